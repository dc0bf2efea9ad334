"""A directory that holds the result of each finished shard of one fit."""

import itertools
import os
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from jaxmle.data import archive
from jaxmle.data.archive import StrPath
from jaxmle.errors import DataError, ModelError

FINGERPRINT_FILE_NAME = "run.mle"
ARCHIVE_KIND = "checkpoint"


class Fingerprint(NamedTuple):
    """All that a fit's results depend on. `software` is readable text, and the other fields are hashes."""

    software: str
    data: str
    model: str
    settings: str


class Checkpoint:
    """The checkpoint directory at `path`, which is created if it does not exist.

    A directory with a different fingerprint, or with unrelated files, is rejected and left unchanged.
    """

    def __init__(self, path: StrPath, fingerprint: Fingerprint) -> None:
        self.directory, self._task_numbers = Path(path), itertools.count(1)
        fingerprint_path = self.directory / FINGERPRINT_FILE_NAME
        if fingerprint_path.is_file():
            _require_same_fingerprint(
                Fingerprint(*archive.read_archive(fingerprint_path, ARCHIVE_KIND)), fingerprint, path
            )
            return
        if self.directory.is_file() or any(
            entry.suffix != archive.PARTIAL_FILE_SUFFIX for entry in self.directory.glob("*")
        ):
            raise DataError(f"{os.fspath(path)!r} is not a checkpoint. Set `checkpoint` to a new or empty directory.")
        self.directory.mkdir(parents=True, exist_ok=True)
        archive.write_archive(fingerprint_path, ARCHIVE_KIND, fingerprint)

    def begin_task(self) -> int:
        """Return the number of the fit's next task, which is the same in every equivalent call."""
        return next(self._task_numbers)

    def load_result[Result](self, shard_name: str, result_type: type[Result]) -> Result | None:
        """Return a shard's result as the named tuple `result_type`, or None if its file is missing or corrupt."""
        try:
            return _restore_named_tuples(
                result_type, archive.read_archive(self._get_result_path(shard_name), ARCHIVE_KIND)
            )
        except FileNotFoundError, DataError:
            return None

    def save_result(self, shard_name: str, result: tuple[Any, ...]) -> None:
        archive.write_archive(self._get_result_path(shard_name), ARCHIVE_KIND, result)

    def _get_result_path(self, shard_name: str) -> Path:
        return self.directory / f"{shard_name}.mle"


def _require_same_fingerprint(saved: Fingerprint, current: Fingerprint, path: StrPath) -> None:
    """Raise an error that names the first field in which the checkpoint at `path` differs from the current fit."""

    def format_message(difference: str) -> str:
        return (
            f"The checkpoint {os.fspath(path)!r} was written {difference}. Delete it to start again, or set "
            "`checkpoint` to another directory."
        )

    if saved.software != current.software:
        raise ModelError(format_message(f"with {saved.software}, but this process has {current.software}"))
    if saved.data != current.data:
        raise DataError(format_message("for other data or groups, or for a model that reads other columns"))
    if saved.model != current.model:
        raise ModelError(format_message("for another model: its formula, constants, prior or bounds differ"))
    if saved.settings != current.settings:
        raise ModelError(
            format_message("with other settings: `starts`, `seed`, `optimizer`, `max_steps`, `min_change` or `backend`")
        )


def _restore_named_tuples(value_type: Any, value: Any) -> Any:
    """Convert the nested plain tuples in `value` to the named tuples that `value_type` and its fields declare."""
    if not hasattr(value_type, "_fields"):
        return value
    return value_type(*map(_restore_named_tuples, get_type_hints(value_type).values(), value, strict=False))
