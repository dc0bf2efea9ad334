"""Random numbers for each group, from NumPy or JAX arrays.

The generator is counter-based and has no state, so they do not depend on the order or the chunks of the requests.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from jaxmle.specification.bounds import get_namespace

#: The number of stream values reserved for each seed. It exceeds every `Stream`, so that no two seeds share a stream.
STREAMS_PER_SEED = 16
#: The number of bits in the fraction of a float64, and so the number of random bits in a uniform variate.
MANTISSA_BITS = 52


class Stream(IntEnum):
    """The independent streams of random numbers. A stream's value is hashed, so changing it changes the starts."""

    POSITION = 0
    GUESS_KIND = 1
    MAGNITUDE = 2
    SIGN = 3
    COLUMN = 4
    ROW = 5
    SECOND_COLUMN = 6
    SECOND_ROW = 7
    STRATEGY = 8
    SOURCE_GROUP = 9
    GUESS_ACCEPTANCE = 10
    RESCALING = 11
    STRUCTURE = 12
    CLUSTER = 13
    PILOT = 14


def sample_uniform(hashes: Any, seed: Any, stream: Stream, start_indices: Any, count: int) -> Any:
    """Return variates strictly between 0 and 1 for the key `hashes`, with shape (groups, starts, `count`)."""
    counters = (start_indices[:, None] * count + np.arange(count)).astype(np.uint64)
    group_keys = _make_group_keys(hashes, seed, stream)
    return _convert_to_uniform(_hash_integers(group_keys[:, None, None] + _hash_integers(counters)))


def sample_group_uniform(hashes: np.ndarray, seed: int) -> np.ndarray:
    """Return a uniform variate for each group with one of the key `hashes`, for selecting a sample of the groups."""
    return _convert_to_uniform(_make_group_keys(hashes, seed, Stream.PILOT))


def _make_group_keys(hashes: Any, seed: Any, stream: Stream) -> Any:
    stream_numbers = get_namespace(hashes).full(1, seed, np.uint64) * STREAMS_PER_SEED + int(stream)
    return _hash_integers(hashes ^ _hash_integers(stream_numbers))


def _convert_to_uniform(bits: Any) -> Any:
    return ((bits >> (64 - MANTISSA_BITS)).view(np.int64).astype(float) + 0.5) * 2.0**-MANTISSA_BITS


def _hash_integers(z: np.ndarray) -> np.ndarray:
    """Return the SplitMix64 hash of each uint64 in `z` (Steele, Lea and Flood, 2014)."""
    z = z + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)
