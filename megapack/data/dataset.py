"""What the stream asks of a dataset, wherever its tokens are kept."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Dataset(Protocol):
    name: str
    notes: list[str]  # what the user should know of it
    masked: bool  # it holds fine-tuning records: only some tokens carry loss, and no record may be cut

    def lengths(self) -> NDArray[np.int64]:
        """Tokens in each document."""

    def tokens(self, document: int, start: int, stop: int) -> NDArray[np.int64]: ...

    def learned(self, document: int, start: int, stop: int) -> NDArray[np.bool_]:
        """Whether predicting each of those tokens carries loss."""

    def digest(self) -> str:
        """Follows the content, and not the place where it is stored."""
