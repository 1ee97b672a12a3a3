"""A tokenised dataset, read by memory map: PREFIX.bin, PREFIX.idx and, for fine-tuning records, PREFIX.mask.

PREFIX.mask is MASK_MAGIC, whose last byte is the version, and then a byte for each token: 1 where it is learned.
PREFIX.meta.json is optional. `prepare` notes the tokenizer there, and what it skipped.
"""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megapack.data.index import read_index
from megapack.errors import UserError
from megapack.hf.hub import read_json

MASK_MAGIC = b"MPMASK\0\1"
META_VERSION = 1
SAMPLES = 32
SAMPLE_TOKENS = 1 << 19


class IndexedDataset:
    def __init__(self, prefix: str | Path, vocab: int, name: str | None = None) -> None:
        self.name, self.vocab = name or str(prefix), vocab
        idx, self.bin = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
        for path in (idx, self.bin):
            if not path.is_file():
                raise UserError(f"{path} is missing. A tokenised dataset needs both its .bin and its .idx.")
        token_type, self.starts, self.masked = read_index(idx, self.bin)
        total = int(self.starts[-1])
        self.all_tokens = np.asarray(np.memmap(self.bin, token_type, "r")) if total else np.empty(0, token_type)
        self.mask = _open_mask(Path(f"{prefix}.mask"), total) if self.masked else None
        meta = read_meta(prefix)
        # Megatron's tools may have written over the pair since, and left the notes behind.
        self.meta = meta if (meta.get("documents"), meta.get("tokens")) == (len(self.starts) - 1, total) else {}
        self.notes: list[str] = self.meta.get("notes", [])
        for sample in self._samples():
            self._check_ids(self.all_tokens[sample], sample.start)

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.starts)

    def tokens(self, document: int, start: int, stop: int) -> NDArray[np.int64]:
        first = int(self.starts[document])
        tokens = self.all_tokens[first + start : first + stop].astype(np.int64)
        self._check_ids(tokens, first + start)
        return tokens

    def learned(self, document: int, start: int, stop: int) -> NDArray[np.bool_]:
        if self.mask is None:
            return np.ones(stop - start, np.bool_)
        first = int(self.starts[document])
        return self.mask[first + start : first + stop] != 0

    def digest(self) -> str:
        digest = hashlib.sha256(self.starts.data)
        for sample in self._samples():
            digest.update(self.all_tokens[sample].astype("<i4").data)
            if self.mask is not None:
                digest.update(self.mask[sample].data)
        return digest.hexdigest()

    def _samples(self) -> list[slice]:
        """All of a small dataset, and evenly spread runs of a large one, so that opening stays quick."""
        total = len(self.all_tokens)
        stride = max(SAMPLE_TOKENS, -(-total // SAMPLES))
        return [slice(start, start + SAMPLE_TOKENS) for start in range(0, total, stride)]

    def _check_ids(self, tokens: NDArray[Any], first: int) -> None:
        if len(tokens) == 0 or (int(tokens.min()) >= 0 and int(tokens.max()) < self.vocab):
            return
        at = int(tokens.argmin() if tokens.min() < 0 else tokens.argmax())
        document = int(np.searchsorted(self.starts, first + at, "right"))
        source = self.bin if self.bin == Path(f"{self.name}.bin") else self.name
        found = f"{source}: document {document:,} has token id {int(tokens[at])}"
        if tokens[at] < 0:
            raise UserError(f"{found}, which is negative. Make the dataset again with `megapack prepare`.")
        raise UserError(
            f"{found}, beyond the vocabulary (model.vocab={self.vocab}). "
            "Set model.vocab to the size of the data's tokenizer, or tokenise with the model's own data.tokenizer."
        )


def read_meta(prefix: str | Path) -> dict[str, Any]:
    meta = read_json(Path(f"{prefix}.meta.json"))
    return meta if meta.get("version") == META_VERSION else {}


def _open_mask(path: Path, tokens: int) -> NDArray[np.uint8]:
    fix = "Copy it with the .bin and .idx, or run `megapack prepare` again."
    if not path.is_file():
        raise UserError(f"{path} is missing, and without it the prompts would be learned too. {fix}")
    if path.stat().st_size != len(MASK_MAGIC) + tokens:
        raise UserError(f"{path} is truncated or belongs to another dataset: it does not have {tokens:,} tokens. {fix}")
    raw = np.asarray(np.memmap(path, np.uint8, "r"))
    if raw[: len(MASK_MAGIC)].tobytes() != MASK_MAGIC:
        raise UserError(f"{path} is not a loss mask that this version of megapack knows. {fix}")
    return raw[len(MASK_MAGIC) :]
