"""Store one value in a ZIP archive of a JSON manifest and NumPy arrays. Writes are atomic."""

import io
import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxmle.data.codec import decode_value, encode_value
from jaxmle.errors import DataError

FORMAT_VERSION = 3
MANIFEST_NAME = "jaxmle.json"
#: The suffix of a file that is still being written.
PARTIAL_FILE_SUFFIX = ".jaxmle-partial"
#: The zlib level, from 1 to 9. The fastest is used, because checkpoints are written during a fit.
COMPRESSION_LEVEL = 1
#: In bytes. A larger array of floats is not compressed, which would save little of it at a tenth of a disk's speed.
MAX_COMPRESSED_FLOAT_SIZE = 2**20

StrPath = str | os.PathLike[str]


def write_archive(path: StrPath, kind: str, value: Any) -> None:
    """Write `value` as an archive of `kind`, and replace the file at `path` once the archive is synced to disk."""
    arrays: list[np.ndarray] = []
    manifest = {"kind": kind, "version": FORMAT_VERSION, "value": encode_value(value, arrays)}
    target_path = Path(path).resolve()
    temporary_path = target_path.parent / f".{uuid.uuid4().hex}{PARTIAL_FILE_SUFFIX}"
    try:
        with temporary_path.open("xb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=COMPRESSION_LEVEL) as archive:
                archive.writestr(MANIFEST_NAME, json.dumps(manifest))
                for index, array in enumerate(arrays):
                    is_stored = array.dtype.kind == "f" and array.nbytes > MAX_COMPRESSED_FLOAT_SIZE
                    archive.compression = zipfile.ZIP_STORED if is_stored else zipfile.ZIP_DEFLATED
                    with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except OSError as error:
        message = f"Cannot write the {kind} {os.fspath(path)!r}: {error.strerror}. Any existing file is unchanged."
        raise OSError(error.errno, message) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def read_archive(path: StrPath, kind: str) -> Any:
    """Return the value in the archive at `path`. No code in the file is executed.

    Raises:
        DataError: If the file is truncated or damaged, is not of `kind`, or has a newer format version.
    """
    quoted_path = repr(os.fspath(path))
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # `zipfile` verifies a member's CRC only at its end, which a parser of damaged data may not reach.
                members = {member.filename: archive.read(member) for member in archive.infolist()}
            manifest = json.loads(members[MANIFEST_NAME])
            if manifest["version"] > FORMAT_VERSION:
                raise DataError(
                    f"{quoted_path} is in version {manifest['version']} of the format, and this jaxmle reads up to "
                    f"version {FORMAT_VERSION}. Upgrade jaxmle."
                )
            if manifest["kind"] != kind:
                raise DataError(f"{quoted_path} holds a {manifest['kind']}, not a {kind}.")

            def read_array(index: int) -> np.ndarray:
                return np.lib.format.read_array(io.BytesIO(members.pop(f"{index}.npy")), allow_pickle=False)

            return decode_value(manifest["value"], read_array)
        except DataError, MemoryError:
            raise
        except Exception as error:  # the decompressors and parsers have no common exception type for invalid input
            raise DataError(f"{quoted_path} is truncated or damaged, or is not a jaxmle {kind} ({error}).") from error
