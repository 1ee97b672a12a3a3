"""From records to token ids, and to the mask of those that are learned.

`tokenizers` spreads a batch over all cores and releases the GIL, so threads are enough to keep it fed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from megapack.data.chat import ChatTemplate, Span
from megapack.data.records import Chat, Completion, Record, Text
from megapack.data.tokenizer import BYTES, Tokenizer


class Encoded(NamedTuple):
    tokens: NDArray[Any]
    learned: NDArray[np.bool_] | None = None  # None: a text, which is learned whole


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.backend = tokenizer, tokenizer.backend
        self.end = self.backend.token_to_id(tokenizer.special["eos_token"])
        # What the tokenizer itself puts before a text, as Llama's does. The end is ours to add, exactly once.
        probe = self.backend.encode("a")
        self.begin = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
        # SentencePiece puts a space before each text, so a completion encoded alone would gain one.
        halves = [self.backend.encode(half, add_special_tokens=False).ids for half in "ab"]
        self.joins_cleanly = self.backend.decode(halves[0] + halves[1]) == "ab"

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        texts = iter(self._ids([record.text for record in records if isinstance(record, Text)]))
        completions = iter(self._completions([record for record in records if isinstance(record, Completion)]))
        chats = iter(self._chats([record for record in records if isinstance(record, Chat)]))
        return [
            Encoded(self._framed(next(texts)))
            if isinstance(record, Text)
            else next(completions if isinstance(record, Completion) else chats)
            for record in records
        ]

    def _ids(self, texts: list[str]) -> list[NDArray[Any]]:
        if self.tokenizer.name == BYTES:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return [
            np.array(each.ids, np.int32) for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def _framed(self, ids: NDArray[Any]) -> NDArray[Any]:
        """A text that spells out its own first or last token does not get it twice."""
        begin = [] if ids[: len(self.begin)].tolist() == self.begin else self.begin
        end = [] if len(ids) and ids[-1] == self.end else [self.end]
        return np.concatenate([np.array(begin, ids.dtype), ids, np.array(end, ids.dtype)])

    def _completions(self, records: list[Completion]) -> list[Encoded]:
        if self.joins_cleanly:  # the prompt gets the tokens that it will have when the model is used
            prompts = self._ids([record.prompt for record in records])
            completions = self._ids([record.completion for record in records])
            parts = [(np.concatenate(pair), len(pair[1])) for pair in zip(prompts, completions, strict=True)]
        else:
            texts = [record.prompt + record.completion for record in records]
            parts = [
                (np.array(each.ids, np.int32), int(_inside(each, [(len(record.prompt), len(text))]).sum()))
                for record, text, each in zip(records, texts, self._with_offsets(texts), strict=True)
            ]
        encoded = []
        for ids, response in parts:
            tokens = self._framed(ids)
            learned = response + (not len(ids) or ids[-1] != self.end)
            encoded.append(Encoded(tokens, np.arange(len(tokens)) >= len(tokens) - learned))
        return encoded

    def _chats(self, records: list[Chat]) -> list[Encoded]:
        """The template has placed the special tokens, so none is added."""
        rendered = [self.template.render(record) for record in records]
        encodings = self._with_offsets([text for text, _ in rendered])
        return [
            Encoded(np.array(each.ids, np.int32), _inside(each, responses))
            for each, (_, responses) in zip(encodings, rendered, strict=True)
        ]

    def _with_offsets(self, texts: list[str]) -> list[Encoding]:
        return self.backend.encode_batch(texts, add_special_tokens=False)


def _inside(encoding: Encoding, spans: list[Span]) -> NDArray[np.bool_]:
    """The tokens that overlap a span. Some tokenizers give a space no width, and place it at its end."""
    starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
    inside = np.zeros(len(starts), np.bool_)
    for first, last in spans:
        if first < last:
            inside |= (stops > first) & ((starts < last) | (stops <= last))
    return inside
