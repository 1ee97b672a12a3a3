"""Raw files in, a tokenised dataset out: read, encode and write, with a few batches in flight at a time."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from megapack.data.encode import Encoded, Encoder
from megapack.data.files import InputFile
from megapack.data.lengths import Lengths
from megapack.data.readers import Reader
from megapack.data.records import Chat, Record, Text
from megapack.data.tokenizer import Tokenizer
from megapack.data.writer import write_dataset
from megapack.errors import UserError

CHARACTERS_PER_CORE = 1 << 18  # in a batch
RECORD_CHARACTERS = 256  # what a record costs beyond its text
IN_FLIGHT = 3
QUIET_SECONDS = 10.0  # between progress lines, where there is no terminal


def tokenise(
    files: Sequence[InputFile], fields: Sequence[str], tokenizer: Tokenizer, prefix: Path
) -> tuple[Lengths, dict[str, Any]]:
    """Returns the documents' lengths, and what was noted in PREFIX.meta.json."""
    reader, lengths = Reader(files, fields), Lengths()
    meta: dict[str, Any] = {"tokenizer": tokenizer.name, "vocabulary": tokenizer.vocabulary_digest()}
    unanswered = learned_tokens = 0
    total = sum(file.path.stat().st_size for file in files)
    with write_dataset(prefix, tokenizer.vocab, meta) as writer, _progress(total) as show:
        for batch in _encoded(_batches(_of_one_kind(reader)), Encoder(tokenizer)):
            masks = [each.learned for each in batch if each.learned is not None]
            writer.add([each.tokens for each in batch], masks)
            lengths.add([len(each.tokens) for each in batch])
            counts = [int(mask[1:].sum()) for mask in masks]
            learned_tokens += sum(counts)
            unanswered += counts.count(0)
            show(reader.bytes_read, writer.tokens)
        meta["notes"] = reader.notes() + ([f"records without a response: {unanswered:,}"] if unanswered else [])
        meta |= {"documents": writer.documents, "tokens": writer.tokens}
        if writer.masked:
            meta["learned"] = learned_tokens
        if writer.tokens == 0:
            others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
            notes_text = "".join(f" ({note})" for note in meta["notes"])
            raise UserError(f"There is no text in {files[0].path}{others}{notes_text}. Check the path and data.fields.")
    return lengths, meta


def _of_one_kind(records: Iterable[Record]) -> Iterator[Record]:
    first: Record | None = None
    for record in records:
        first = first or record
        if isinstance(record, Text) != isinstance(first, Text):
            text, other = (first, record) if isinstance(first, Text) else (record, first)
            raise UserError(
                f"{text.where} is plain text, and {other.where} is a fine-tuning record. One dataset holds one kind: "
                "name only those files, or list the two kinds apart in data.path."
            )
        yield record


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    batch, size = [], 0
    for record in records:
        batch.append(record)
        texts = [message["content"] for message in record.messages] if isinstance(record, Chat) else record[1:]
        size += RECORD_CHARACTERS + sum(map(len, texts))
        if size >= cores * CHARACTERS_PER_CORE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(batches: Iterable[list[Record]], encoder: Encoder) -> Iterator[list[Encoded]]:
    waiting: deque[Future[list[Encoded]]] = deque()
    with ThreadPoolExecutor(IN_FLIGHT) as threads:
        for batch in batches:
            waiting.append(threads.submit(encoder.encode, batch))
            if len(waiting) == IN_FLIGHT:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


@contextmanager
def _progress(total_bytes: int) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line now and then elsewhere."""
    terminal, next_line = sys.stderr.isatty(), time.monotonic()
    with Progress(console=Console(stderr=True), transient=True, disable=not terminal) as bar:
        task = bar.add_task("Tokenising", total=total_bytes)

        def show(bytes_read: int, tokens: int) -> None:
            nonlocal next_line
            bar.update(task, completed=bytes_read, description=f"Tokenising: {tokens:,} tokens")
            if not terminal and time.monotonic() >= next_line:
                print(f"Tokenising: {bytes_read / total_bytes:.0%} read, {tokens:,} tokens", file=sys.stderr)
                next_line = time.monotonic() + QUIET_SECONDS

        yield show
