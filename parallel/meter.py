"""Counts bytes of real storage, so that a view or a stray reference that keeps memory alive shows."""

from __future__ import annotations

import weakref

from torch import Tensor


class Meter:
    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._references: dict[int, weakref.ref[object]] = {}
        self._freed: list[int] = []  # any thread may free a tensor, so it only appends here
        self._held = 0

    def watch(self, tensor: Tensor) -> Tensor:
        """Count the tensor's whole storage, once, until it is freed."""
        storage = tensor.untyped_storage()
        key, freed = id(storage), self._freed
        self._settle()
        if key not in self._sizes:
            self._references[key] = weakref.ref(storage, lambda _: freed.append(key))
            self._sizes[key] = storage.nbytes()
            self._held += self._sizes[key]
        return tensor

    @property
    def held(self) -> int:
        self._settle()
        return self._held

    def _settle(self) -> None:
        while self._freed:
            key = self._freed.pop()
            self._held -= self._sizes.pop(key)
            del self._references[key]
