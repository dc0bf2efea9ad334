"""Split work into chunks of one size, so that one compiled program serves them all."""

from collections.abc import Iterator

import numpy as np


def iterate_padded_chunks(count: int, chunk_size: int) -> Iterator[np.ndarray]:
    """Yield the indices below `count`, `chunk_size` at a time. The last chunk is padded with the last index."""
    for start in range(0, count, chunk_size):
        yield np.minimum(np.arange(start, start + chunk_size), count - 1)
