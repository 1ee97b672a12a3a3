"""What a row of JSONL or Parquet means: a text, a prompt with its completion, or a chat."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from megapack.errors import UserError

MAX_DOCUMENT_BYTES = 32 << 20  # a tokenizer needs about 150 times its text in memory
USUAL_FIELDS = (("messages",), ("conversations",), ("prompt", "completion"), ("prompt", "response"), ("text",))
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}


class Text(NamedTuple):
    where: str
    text: str


class Completion(NamedTuple):
    where: str
    prompt: str
    completion: str


class Chat(NamedTuple):
    where: str
    messages: list[dict[str, Any]]
    first_learned: int  # the assistant's turns before this message belong to the prompt
    tools: Any


Record = Text | Completion | Chat


def usual_fields(names: Collection[str]) -> tuple[str, ...] | None:
    return next((fields for fields in USUAL_FIELDS if all(field in names for field in fields)), None)


def choose_fields(row: Mapping[str, Any], given: Sequence[str], where: str) -> Sequence[str]:
    """The fields to read from a file whose first row this is."""
    # A field that merely has a chat's name, such as a count of messages, is an extra field.
    names = [name for name in row if name not in ("messages", "conversations") or isinstance(row[name], list)]
    if fields := given or usual_fields(names) or usual_fields([name for name in row if row[name] is None]):
        return fields
    texts = [name for name, value in row.items() if isinstance(value, str | list)]
    likeliest = max(texts, key=lambda name: len(str(row[name])), default="NAME")
    raise UserError(
        f"{where}: no 'text', 'messages', or 'prompt' and 'completion' among its fields {list(row)}. "
        f"Name the text with data.fields={likeliest}, or a prompt and its completion with 'data.fields=[NAME,NAME]'."
    )


def make_record(row: Mapping[str, Any], fields: Sequence[str], where: str) -> Record | None:
    """None if the row is empty."""
    for field in fields:
        if field not in row:
            raise UserError(f"{where}: no field {field!r} among {list(row)}. Correct the record, or set data.fields.")
    values = [row[field] for field in fields]
    if all(value in (None, "", []) for value in values):
        return None
    if all(isinstance(value, str) for value in values):
        check_text("".join(values), where)
        return Text(where, *values) if len(values) == 1 else Completion(where, *values)
    if all(isinstance(value, list) for value in values):
        messages = [_message(message, where) for value in values for message in value]
        check_text("".join(message["content"] for message in messages), where)
        return Chat(where, messages, len(values[0]) if len(values) == 2 else 0, row.get("tools"))
    found = " and ".join(f"{field!r} is {value!r:.40}" for field, value in zip(fields, values, strict=True))
    raise UserError(f"{where}: {found}, where text or a list of messages belongs. Correct it, or set data.fields.")


def _message(message: Any, where: str) -> dict[str, Any]:
    shape = 'Write each as {"role": "user", "content": "..."}.'
    if not isinstance(message, dict):
        raise UserError(f"{where}: {message!r:.40} is in a list, but is not a chat message. {shape}")
    message = {name: value for name, value in message.items() if value is not None}  # Parquet fills in nulls
    role = message.get("role", message.get("from"))
    content = message.get("content", message.get("value", "" if "tool_calls" in message else None))
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if str(role).strip().lower() not in ROLES:
        raise UserError(f"{where}: a message has the role {role!r}. Use system, user, assistant or tool.")
    if not isinstance(content, str):
        raise UserError(f"{where}: a message's content is {content!r:.40}, and not text. {shape}")
    return message | {"role": ROLES[role.strip().lower()], "content": content}


def check_text(text: str, where: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        if 0xDC80 <= code <= 0xDCFF:  # how the decoder passes on a byte that it cannot read
            raise UserError(f"{where}: byte {code & 0xFF:#x} is not UTF-8. Save the file as UTF-8.") from None
        raise UserError(f"{where}: \\u{code:04x} is half of a character (a lone surrogate). Remove it.") from None
    if size > MAX_DOCUMENT_BYTES:
        raise too_large(where)


def too_large(where: str) -> UserError:
    return UserError(
        f"{where}: the document is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB. "
        "Split it into several files, or into several lines of JSONL."
    )
