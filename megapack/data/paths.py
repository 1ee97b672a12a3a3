"""From the paths that a user gives to datasets."""

from __future__ import annotations

from megapack.data.config import DataConfig
from megapack.data.dataset import Dataset
from megapack.data.indexed import IndexedDataset


def open_datasets(paths: list[str], key: str, data: DataConfig, vocab: int) -> list[Dataset]:
    return [IndexedDataset(path.removesuffix(".bin").removesuffix(".idx"), vocab) for path in paths]
