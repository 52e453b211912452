"""Writing files so that a failure leaves the old one whole."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


def writable(path: PathLike) -> Path:
    """`path` in full, once a trial beside it has shown that it can be written."""
    with _scratch_for(path) as (scratch, target):
        # An empty file would fit on a full disk.
        scratch.write_bytes(b"\0")
    return target


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path to write, which takes the place of `path` if all goes well."""
    with _scratch_for(path) as (scratch, target):
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(target)


@contextlib.contextmanager
def _scratch_for(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """A scratch path and `path` in full. Errors name `path`, the only one that the user knows."""
    target = Path(path).expanduser().resolve()
    try:
        if not target.parent.is_dir():
            raise FileNotFoundError(f"the folder {target.parent} does not exist")
        if target.is_dir():
            raise IsADirectoryError("it is a folder")
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError("it is read-only")
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".diffho-") as folder:
            yield Path(folder, target.name), target
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        renamed = type(error)(f"Cannot write {path}: {reason}.")
        renamed.errno = error.errno
        raise renamed from error
