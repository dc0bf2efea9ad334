"""The cache for traces and compiled programs."""

import threading
from collections.abc import Callable, Hashable
from typing import Any


class Cache:
    """A thread-safe memo table. A value's type is that of the function that builds it.

    Args:
        max_size: The number of most recently used entries to keep, or None to keep all.
    """

    def __init__(self, max_size: int | None = None) -> None:
        self._entries: dict[Hashable, Any] = {}
        self._lock = threading.RLock()  # reentrant, because one value is often built from another
        self._max_size = max_size

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get_or_build[Value](self, key: Hashable, build: Callable[[], Value]) -> Value:
        """Return the value for `key`. If there is none, one thread calls `build` while the others wait."""
        with self._lock:
            value = self._entries[key] = self._entries.pop(key) if key in self._entries else build()
            if self._max_size is not None and len(self._entries) > self._max_size:
                del self._entries[next(iter(self._entries))]
            return value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)
