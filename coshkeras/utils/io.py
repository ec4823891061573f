"""Atomic writes: an interruption leaves the old file or the new one, never a partial file."""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]
TEMPORARY_PREFIX = ".coshkeras-partial-"
# The format of stored models, runs and searches. Releases 0.1.0 and 0.2.0 wrote 1 and 2.
FORMAT_VERSION = 3
# Windows cannot open a directory (EACCES), and some network mounts cannot sync one.
_SYNC_UNSUPPORTED = {
    errno.EACCES,
    errno.EBADF,
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
}


class DirectoryInUseError(FileExistsError):
    """The directory holds another run or search, which is replaced only on request."""


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success."""
    path = Path(path)
    # Not `tempfile`: on Windows, a file keeps its directory's private permissions after a rename.
    directory = path.parent / f"{TEMPORARY_PREFIX}{secrets.token_hex(4)}"
    path.parent.mkdir(parents=True, exist_ok=True)
    directory.mkdir()
    try:
        temporary_path = directory / path.name
        yield temporary_path
        for entry in (*temporary_path.rglob("*"), temporary_path):
            sync_to_disk(entry)
        if temporary_path.is_dir() and path.is_dir():  # A rename cannot replace a directory.
            path.rename(directory / f"old-{path.name}")
        temporary_path.replace(path)
    finally:
        shutil.rmtree(directory, ignore_errors=True)
    sync_to_disk(path.parent)


def sync_to_disk(path: Path) -> None:
    """Flush a file's contents, or a directory's entries, if the file system supports it.

    Raises:
        OSError: If the data could not be stored, as on a full disk.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _SYNC_UNSUPPORTED:
            raise OSError(error.errno, error.strerror, str(path)) from None


def write_json(path: PathLike, value: Any) -> None:
    """Write `value` to `path` atomically, as indented JSON in UTF-8."""
    text = json.dumps(value, indent=1, ensure_ascii=False) + "\n"
    with write_atomically(path) as temporary_path:
        # Surrogates from a non-UTF-8 file name become JSON escapes, which read back unchanged.
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, truncated to 300 characters, or else its type's name."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
