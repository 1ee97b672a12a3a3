"""Finds input files, and opens them as people save them: compressed or not, in UTF-8, -16 or -32, with any line end.

Compression and encoding are told from the first bytes, since names are often wrong.
"""

from __future__ import annotations

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from megapack.errors import UserError

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
TOKENISED = (".idx", ".bin", ".mask", ".meta.json")
BYTE_ORDER_MARKS = {  # UTF-32's mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
HEAD_BYTES = 4096


class InputFile(NamedTuple):
    path: Path
    named: bool  # by the user or by their pattern; otherwise it was found in a folder


def find_files(entry: str, key: str) -> list[InputFile]:
    """The files of a path, a folder or a pattern, in order of name. A folder's hidden files are passed over."""
    path = Path(entry).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
    if not entry or not matches:
        raise UserError(f"{key}={entry}: there is no such file, folder or .bin/.idx pair. Check the path.")
    files: dict[Path, InputFile] = {}
    for match in matches:
        found = [InputFile(each, False) for each in _walk(match, ())] if match.is_dir() else [InputFile(match, True)]
        for file in found:
            if not file.path.is_file():
                raise UserError(f"{file.path} is a broken link, a pipe or a device. Give {key} regular files.")
            files.setdefault(file.path, file)
    if not files:
        raise UserError(f"{key}={entry} holds no files. Check the path.")
    return list(files.values())


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link to one of its own parents
        return
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise UserError(f"{folder} cannot be listed: {error.strerror}. Check its permissions.") from None
    for name in names:
        if (folder / name).is_dir():
            yield from _walk(folder / name, (*above, real))
        else:
            yield folder / name


def tokenised_prefix(file: InputFile) -> str | None:
    """The prefix of the tokenised dataset that this file is part of."""
    for ending in TOKENISED:
        if file.path.name.endswith(ending):
            prefix = str(file.path).removesuffix(ending)
            if (file.named and ending in (".idx", ".bin")) or all(os.path.isfile(prefix + e) for e in (".idx", ".bin")):
                return prefix
    return None


def plain_suffix(path: Path) -> str:
    """`.jsonl` for `Train.JSONL.gz`."""
    return Path(path.stem if path.suffix.lower() in COMPRESSED else path.name).suffix.lower()


@contextmanager
def open_text(path: Path, file: IO[bytes]) -> Iterator[IO[str] | None]:
    """The decoded text of `file`, or None if it is binary. Invalid bytes become surrogates, for the caller to place."""
    try:
        stream = io.BufferedReader(_decompress(file), 1 << 16)
        encoding = _encoding(stream.peek(HEAD_BYTES)[:HEAD_BYTES])
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        with io.TextIOWrapper(stream, encoding or "utf-8", errors) as text:
            yield text if encoding else None
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not valid {error.encoding}: {error.reason}. Save it as UTF-8.") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} is truncated or damaged: {error}. Copy it again.") from None


def _decompress(file: IO[bytes]) -> Any:
    magic = file.read(10)
    file.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if magic.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
        return bz2.BZ2File(file)
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # a Zstandard frame, or the one that pzstd skips
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    return file


def _encoding(head: bytes) -> str | None:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if b"\0" not in head:
        return None if head.startswith(b"%PDF-") else "utf-8-sig"
    # UTF-16 with no mark: the zeros are the high bytes of ASCII characters, and no character is a control code.
    encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    text = head.decode(encoding, "ignore")
    plain = sum(character.isascii() for character in text)
    control = any(character < " " and not character.isspace() for character in text)
    if len(text) < 8 * head.count(0) and 8 * plain > len(text) and not control:
        return encoding
    stray = head.count(0) <= 1 + len(head) // 100 and "\ufffd" not in head.decode(errors="replace")[:-1]
    return "utf-8-sig" if stray else None
