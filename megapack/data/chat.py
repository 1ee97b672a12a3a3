"""Renders a chat with the tokenizer's template, as transformers does, and finds the assistant's words in it.

A response starts where the template's generation prompt ends, and runs through its end-of-turn token. Both places
come from rendering the chat up to that turn, so the template needs no special marks.
"""

from __future__ import annotations

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megapack.data.records import Chat
from megapack.data.tokenizer import Tokenizer
from megapack.errors import UserError

Span = tuple[int, int]  # of characters
TODAY = datetime(2024, 7, 26)  # Llama 3's templates print the date, and a dataset must not change with the calendar


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.name = f"the chat template of {tokenizer.name}"
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals.update(tokenizer.special, raise_exception=_refuse, strftime_now=TODAY.strftime)
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", tokenizer.chat_template)
        source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
        try:
            self.template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise UserError(f"data.tokenizer: {self.name} is not valid Jinja ({error}). Correct it.") from None

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the responses in it."""
        text, responses = self._render(chat, len(chat.messages)), []
        for turn, message in enumerate(chat.messages):
            if message["role"] != "assistant" or turn < chat.first_learned:
                continue
            prompt, answered = self._render(chat, turn, prompting=True), self._render(chat, turn + 1).rstrip()
            if not text.startswith(prompt) or not text.startswith(answered):
                raise UserError(
                    f"{chat.where}: {self.name} rewrites earlier turns as the chat grows, so the responses cannot be "
                    "found. Write the records as prompts and completions."
                )
            responses.append((len(prompt), len(answered)))
        return text, responses

    def _render(self, chat: Chat, turns: int, prompting: bool = False) -> str:
        try:
            return self.template.render(
                messages=chat.messages[:turns], tools=chat.tools, add_generation_prompt=prompting
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{chat.where}: {self.name} refuses this chat ({error}). Correct the record.") from None


def _refuse(message: Any) -> NoReturn:
    raise jinja2.TemplateError(message)
