"""The built-in corpus: the bytes of this Python's standard library, a source file to a document."""

from __future__ import annotations

import hashlib
import os
import platform
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megapack.errors import UserError

NOT_STANDARD = frozenset({"site-packages", "dist-packages", "__pycache__"})


class StandardLibrary:
    masked = False

    def __init__(self, vocab: int, tokenizer: str | None) -> None:
        if vocab < 256:
            raise UserError(
                f"model.vocab={vocab} is too small for the built-in corpus, whose tokens are bytes. "
                "Set model.vocab to 256 or more, or set data.path."
            )
        self.name = f"the built-in corpus (the bytes of Python {platform.python_version()}'s standard library)"
        self.notes = [] if tokenizer in (None, "bytes") else [f"WARNING: {tokenizer} is not used; set data.path"]
        self.root = Path(os.__file__).parent
        self.files: list[Path] = []
        for folder, folders, names in os.walk(self.root):
            folders[:] = sorted(set(folders) - NOT_STANDARD)
            paths = (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
            self.files += [path for path in paths if os.access(path, os.R_OK)]
        self.sizes = np.array([path.stat().st_size for path in self.files], np.int64)

    def lengths(self) -> NDArray[np.int64]:
        return self.sizes

    def tokens(self, document: int, start: int, stop: int) -> NDArray[np.int64]:
        tokens = np.fromfile(self.files[document], np.uint8, stop - start, offset=start)
        if len(tokens) != stop - start:
            raise UserError(f"{self.files[document]} changed during the run. Start the run again.")
        return tokens.astype(np.int64)

    def learned(self, document: int, start: int, stop: int) -> NDArray[np.bool_]:
        return np.ones(stop - start, np.bool_)

    def digest(self) -> str:
        return hashlib.sha256(self.sizes.tobytes()).hexdigest()
