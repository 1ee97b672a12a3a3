"""A document as the model sees it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NO_TARGET = -1


class Document(NamedTuple):
    """`targets[i]` is the token that follows `tokens[i]`, or NO_TARGET at the end and where there is no loss."""

    tokens: NDArray[np.int64]
    targets: NDArray[np.int64]
