"""Writes a tokenised dataset in constant memory, and so that no crash leaves a wrong one.

Everything is written in a hidden folder beside the prefix. Then the old index goes, and the new one moves in last:
a prefix that has an index is whole. The next run clears the folder of one that was killed.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
from numpy.typing import NDArray

from megapack.data.index import CHUNK, HEADER, MAGIC, RECORD_MODE, TOKEN_TYPES, VERSION
from megapack.data.indexed import MASK_MAGIC, META_VERSION
from megapack.errors import UserError


def token_code(vocab: int) -> int:
    """The narrowest of Megatron's token types that holds every id."""
    return 1 if vocab <= 1 << 8 else 8 if vocab <= 1 << 16 else 4


class Writer:
    def __init__(self, files: dict[str, IO[bytes]], vocab: int) -> None:
        self.files, self.code = files, token_code(vocab)
        self.documents = self.tokens = 0
        self.masked = False
        files[".idx"].write(bytes(HEADER.size))
        files[".mask"].write(MASK_MAGIC)

    def add(self, documents: Sequence[NDArray[Any]], learned: Sequence[NDArray[np.bool_]] = ()) -> None:
        tokens = np.concatenate(documents).astype(TOKEN_TYPES[self.code])
        self.files[".bin"].write(tokens.data)
        self.files[".idx"].write(np.array([len(document) for document in documents], "<i4").data)
        if learned:
            self.files[".mask"].write(np.concatenate(learned).data)
            self.masked = True
        self.documents += len(documents)
        self.tokens += len(tokens)

    def finish(self, meta: dict[str, Any]) -> None:
        index, width = self.files[".idx"], np.dtype(TOKEN_TYPES[self.code]).itemsize
        end = 0
        for first in range(0, self.documents, CHUNK):
            index.seek(HEADER.size + 4 * first)
            sizes = np.frombuffer(index.read(4 * min(CHUNK, self.documents - first)), "<i4").astype("<i8") * width
            index.seek(0, os.SEEK_END)
            index.write((end + np.cumsum(sizes) - sizes).data)
            end += int(sizes.sum())
        for first in range(0, self.documents + 1, CHUNK):
            index.write(np.arange(first, min(first + CHUNK, self.documents + 1), dtype="<i8").data)
        if self.masked:
            index.write(bytes([RECORD_MODE]) * self.documents)
        index.seek(0)
        index.write(HEADER.pack(MAGIC, VERSION, self.code, self.documents, self.documents + 1))
        meta = {"version": META_VERSION, "documents": self.documents, "tokens": self.tokens, **meta}
        self.files[".meta.json"].write(json.dumps(meta, indent=2).encode() + b"\n")
        for file in self.files.values():
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def write_dataset(prefix: Path, vocab: int, meta: dict[str, Any]) -> Iterator[Writer]:
    """`meta` is read at the end, so the caller may add to it."""
    endings = (".bin", ".mask", ".meta.json", ".idx")
    partial = prefix.with_name(f".{prefix.name}.partial")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.enter_context(filelock.FileLock(partial / "lock", timeout=0))
            stack.callback(shutil.rmtree, partial, ignore_errors=True)
            files: dict[str, IO[bytes]] = {e: stack.enter_context((partial / f"new{e}").open("w+b")) for e in endings}
            writer = Writer(files, vocab)
            yield writer
            writer.finish(meta)
            Path(f"{prefix}.idx").unlink(missing_ok=True)
            for ending in endings:
                if ending == ".mask" and not writer.masked:
                    Path(f"{prefix}.mask").unlink(missing_ok=True)
                else:
                    (partial / f"new{ending}").replace(f"{prefix}{ending}")
    except filelock.Timeout:
        raise UserError(f"Another process is writing {prefix}. Wait for it, or choose another prepare.out.") from None
    except OSError as error:
        raise UserError(f"{prefix} cannot be written: {error}. Free some space, or choose another place.") from None
