"""The convergence status of an estimate."""

from enum import Enum

import numpy as np
from numpy.typing import ArrayLike


class Status(np.uint8, Enum):
    """Arrays hold these one-byte codes, so an array of zeros is all converged. Users see each one's `label`."""

    CONVERGED = 0
    STALLED = 1
    MAX_STEPS = 2
    UNBOUNDED = 3
    FAILED = 4

    @property
    def label(self) -> str:
        return self.name.lower()


STATUS_DTYPE = np.dtype(np.uint8)
#: The label of each code.
STATUS_LABELS = tuple(status.label for status in Status)


def decode_statuses(codes: np.ndarray) -> np.ndarray:
    """Return an array of objects with the label of each of `codes`."""
    return np.array(STATUS_LABELS, object)[codes]


def encode_statuses(labels: ArrayLike) -> np.ndarray:
    """Return the code of each of `labels`, with shape (labels,)."""
    return np.array([STATUS_LABELS.index(label) for label in np.ravel(labels)], STATUS_DTYPE)
