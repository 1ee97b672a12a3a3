"""A shuffle that needs no table: any place of any epoch is computed directly, from the seed.

It is a Feistel network over the next power of four, applied again until the result is in range (Black and Rogaway's
cycle walking). Unlike a library's generator it cannot change between versions, which would break a resumed run.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

ROUNDS = 8


def shuffled(places: NDArray[np.int64], size: int, key: int) -> NDArray[np.int64]:
    """The items at `places` of an endless stream in which each run of `size` places is a new permutation."""
    epochs, items = np.divmod(places.astype(np.uint64), np.uint64(size))
    keys = _mix(_mix(epochs) ^ np.uint64(key))
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    walking = np.arange(len(items))
    while len(walking):
        left, right, round_keys = items[walking] >> half, items[walking] & low, keys[walking]
        for _ in range(ROUNDS):
            round_keys = _mix(round_keys)
            left, right = right, left ^ (_mix(right ^ round_keys) & low)
        items[walking] = left << half | right
        walking = walking[items[walking] >= size]
    return items.astype(np.int64)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64 (Steele, Lea and Flood)."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
