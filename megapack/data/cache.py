"""Tokenises raw files on first use, so that `data.path` can name them.

An entry is keyed by everything that decides its tokens. When all ranks ask at once, one works and the rest wait.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import filelock

from megapack.data.config import DataConfig, as_list
from megapack.data.files import InputFile
from megapack.data.tokenise import tokenise
from megapack.data.tokenizer import load_tokenizer
from megapack.errors import UserError

CACHE_VERSION = 1  # changes when the same files would give other tokens


def cached_prefix(files: Sequence[InputFile], data: DataConfig) -> Path:
    tokenizer, fields = load_tokenizer(data.tokenizer), as_list(data.fields)
    # The change time moves even when an edit keeps the size and restores the modification time.
    states = [
        (str(f.path.resolve()), f.named, (s := f.path.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in files
    ]
    recipe = [CACHE_VERSION, states, fields, tokenizer.backend.to_str(), tokenizer.special, tokenizer.chat_template]
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(data.cache_dir or home / "megapack").expanduser()
    prefix = folder / hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:24]

    def ready() -> bool:
        return all(os.path.isfile(f"{prefix}{ending}") for ending in (".idx", ".bin"))

    if not ready():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder / f".{prefix.name}.lock"):
                if not ready():
                    tokenise(files, fields, tokenizer, prefix)
        except OSError as error:
            raise UserError(f"The cache {folder} cannot be written: {error}. Set data.cache_dir.") from None
    return prefix
