"""Streams the records of JSONL, JSON, Parquet and text files. What is passed over is counted, for the report."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from megapack.data.files import InputFile, open_text, plain_suffix
from megapack.data.records import (
    MAX_DOCUMENT_BYTES,
    Record,
    Text,
    check_text,
    choose_fields,
    make_record,
    too_large,
    usual_fields,
)
from megapack.errors import UserError

JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
PARQUET = (".parquet", ".parq", ".pq")
TABLES = (".csv", ".tsv", ".arrow", ".xlsx")
MAX_JSON_CHARACTERS = 8 * MAX_DOCUMENT_BYTES  # in a line, or in a file that is not in lines; an escape takes six
PADDING = " \t\r\n\ufeff\x1a"  # joined files have byte order marks inside, and DOS ends a file with Ctrl-Z
BETWEEN_VALUES = re.compile(f"[{PADDING},]*")
Row = tuple[str, Any]  # where it is, and its value


class Reader:
    def __init__(self, files: Sequence[InputFile], fields: Sequence[str]) -> None:
        if len(fields) > 2:
            raise UserError(f"data.fields={list(fields)}: name one text field, or a prompt's and a completion's.")
        self.files, self.fields = files, fields
        self.decoder = json.JSONDecoder(strict=False)  # allows a raw tab inside a string
        self.bytes_read = 0
        self.empty = 0
        self.empty_files: list[Path] = []
        self.binary: list[Path] = []
        self.texts: list[Path] = []
        self.has_records = False

    def __iter__(self) -> Iterator[Record]:
        for file in self.files:
            before, size = self.bytes_read, file.path.stat().st_size
            try:
                raw = file.path.open("rb")
            except OSError as error:
                raise UserError(f"{file.path} cannot be read: {error.strerror}. Check its permissions.") from None
            rows = 0
            with raw:
                for record in self._read(file, raw):
                    rows += 1
                    self.bytes_read = before + (size if raw.closed else raw.tell())
                    if record is None:
                        self.empty += 1
                    else:
                        yield record
            self.bytes_read = before + size
            if rows == 0 and self.binary[-1:] != [file.path]:
                self.empty_files.append(file.path)

    def notes(self) -> list[str]:
        notes = [f"empty texts skipped: {self.empty:,}"] if self.empty else []
        for kind, paths in (("binary files", self.binary), ("files with no records", self.empty_files)):
            if paths:
                notes.append(f"{kind} skipped: {len(paths):,}, such as {paths[0]}")
        if self.has_records and self.texts:
            notes.append(f"files read as plain text among the records: {len(self.texts):,}, such as {self.texts[0]}")
        return notes

    def _read(self, file: InputFile, raw: IO[bytes]) -> Iterator[Record | None]:
        path, suffix, magic = file.path, plain_suffix(file.path), raw.read(32)
        raw.seek(0)
        if magic.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
        if suffix in PARQUET or magic.startswith(b"PAR1\x15"):
            yield from self._records(self._parquet_rows(path, raw))
            return
        if suffix in TABLES and file.named:
            raise UserError(f"{path}: {suffix} tables are not read. Save it as JSONL or Parquet.")
        with open_text(path, raw) as text:
            if text is None:
                if file.named or suffix in JSON_LINES:
                    raise UserError(f"{path} is binary, and not text, JSONL or Parquet. Extract or convert it.")
                self.binary.append(path)
                return
            lines = _lines(path, text)
            opening = list(_through_first_text(lines))
            first = opening[-1].strip(PADDING) if opening else ""
            lines = itertools.chain(opening, lines)
            if suffix in JSON_LINES or (suffix == ".json" and file.named) or self._is_record(first):
                in_lines = not first.startswith("[") and first != "{"
                yield from self._records(self._json_lines(path, lines) if in_lines else self._json_whole(path, lines))
            elif suffix == ".json":
                yield from self._json_or_text(path, list(_limited(path, lines)))
            else:
                yield self._text(path, lines)

    def _is_record(self, value: Any) -> bool:
        """Tells records under another name, such as train.txt or part-0001.gz, from text."""
        if isinstance(value, str) and value.startswith("{"):
            try:
                value = self.decoder.decode(value)
            except (ValueError, RecursionError):
                return False
        return isinstance(value, dict) and bool(usual_fields(value) or value.keys() & self.fields)

    def _json_or_text(self, path: Path, lines: list[str]) -> Iterator[Record | None]:
        """A .json file in a folder may be a shard of records, or just one more file of a source tree."""
        try:
            _, first = next(self._json_whole(path, lines), ("", None))
        except UserError:
            first = None
        if self._is_record(first):
            yield from self._records(self._json_whole(path, lines))
        else:
            yield self._text(path, lines)

    def _text(self, path: Path, lines: Iterable[str]) -> Text | None:
        kept, size = [], 0
        for number, line in enumerate(lines, 1):
            if not line.isascii():
                check_text(line, f"{path}, line {number}")
            if (size := size + len(line.encode())) > MAX_DOCUMENT_BYTES:
                raise too_large(str(path))
            kept.append(line)
        if not kept:
            return None
        self.texts.append(path)
        return Text(str(path), "".join(kept))

    def _records(self, rows: Iterable[Row]) -> Iterator[Record | None]:
        fields: Sequence[str] = ()
        for where, row in rows:
            if not isinstance(row, dict):
                raise UserError(f'{where}: {row!r:.40} is not a JSON object. Write each record as {{"text": "..."}}.')
            if not all(field in row for field in fields) or not fields:
                fields = choose_fields(row, self.fields, where)
            self.has_records = True
            yield make_record(row, fields, where)

    def _json_lines(self, path: Path, lines: Iterable[str]) -> Iterator[Row]:
        for number, line in enumerate(lines, 1):
            if line := line.strip(PADDING):
                for _, value in self._values(path, line, number):
                    yield f"{path}, line {number}", value

    def _json_whole(self, path: Path, lines: Iterable[str]) -> Iterator[Row]:
        """One array of records, or indented records one after another."""
        text = "".join(_limited(path, lines)).rstrip(PADDING)
        if array := text.lstrip(PADDING).startswith("["):
            text = text.replace("[", " ", 1)
        for number, value in self._values(path, text[:-1] if array and text.endswith("]") else text, 1):
            yield f"{path}, line {number}", value
        if array and not text.endswith("]"):
            raise UserError(f"{path} is truncated: its JSON array is never closed. Copy it again.")

    def _values(self, path: Path, text: str, line: int) -> Iterator[tuple[int, Any]]:
        """The JSON values in `text`, which starts at `line`, each with its own line."""
        fix = "Correct it: each line holds one JSON object."
        first_line, start, stop = line, 0, 0
        while (gap := BETWEEN_VALUES.match(text, stop)) and gap.end() < len(text):
            line += text.count("\n", start, gap.end())
            start = gap.end()
            try:
                value, stop = self.decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                place = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
                raise UserError(f"{place}: not valid JSON ({error.msg.removesuffix(' at')}). {fix}") from None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, line {line}: not readable as JSON ({error}). {fix}") from None
            yield line, value

    def _parquet_rows(self, path: Path, raw: IO[bytes]) -> Iterator[Row]:
        import pyarrow.parquet

        try:
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            for first in itertools.islice(table.iter_batches(1), 1):
                fields = choose_fields(first.to_pylist()[0], self.fields, f"{path}, row 1")
                names = table.schema_arrow.names
                columns = [name for name in names if name in (*fields, "tools")] if {*fields} <= {*names} else names
                rows = (row for batch in table.iter_batches(128, columns=columns) for row in batch.to_pylist())
                for number, row in enumerate(rows, 1):
                    yield f"{path}, row {number}", {name: _decoded(value) for name, value in row.items()}
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is truncated, damaged or not Parquet ({error}). Copy it again.") from None


def _decoded(value: Any) -> Any:
    """Some writers store text as plain bytes."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _lines(path: Path, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_JSON_CHARACTERS), ""), 1):
        if len(line) == MAX_JSON_CHARACTERS:
            raise too_large(f"{path}, line {number}")
        yield line


def _through_first_text(lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        yield line
        if line.strip(PADDING):
            return


def _limited(path: Path, lines: Iterable[str]) -> Iterator[str]:
    size = 0
    for line in lines:
        if (size := size + len(line)) > MAX_JSON_CHARACTERS:
            raise UserError(
                f"{path} is JSON of over {MAX_JSON_CHARACTERS >> 20} MiB. Write it as JSONL, which streams."
            )
        yield line
