"""Compiled programs kept between processes. They are code, so only this user may write them."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import pickle
import stat
import sys
from pathlib import Path
from types import FunctionType
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .files import replacing
from .jax_internals import get_target_fingerprint
from .memory import device_memory
from .user_code import contains_user_code, is_equinox_marker

MOST_BYTES = 2**28
# A program holds these libraries' code or, in the case of the last two, their tables.
LIBRARIES = ("jax", "jaxlib", "equinox", "numpy", "scipy", "xraydb", "xraylib")

_PACKAGE = Path(__file__).parents[1]
_DIGEST_BYTES = hashlib.sha256().digest_size


def _source_digest() -> str:
    sources = sorted(_PACKAGE.rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()


_SOURCE_AT_IMPORT = _source_digest()


def folder() -> Path | None:
    """$DIFFHO_CACHE or diffho in the user's cache folder; None if it is off or is not private."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not (name := os.environ.get("DIFFHO_CACHE", os.path.join(home, "diffho"))):
        return None
    try:
        Path(name).mkdir(mode=0o700, parents=True, exist_ok=True)
        return Path(name) if _is_private(os.stat(name)) else None
    except OSError:
        return None


def _is_private(status: os.stat_result) -> bool:
    open_to_others = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name != "posix" or (status.st_uid == os.getuid() and not open_to_others)


@functools.cache
def _installation() -> str:
    files = (os.stat(importlib.util.find_spec(name).origin) for name in LIBRARIES)  # type: ignore[union-attr, arg-type]
    versions = (sys.version, jax.__version__, eqx.__version__, np.__version__)
    device = jax.local_devices()[0]
    # Machines with different processors may share a home directory.
    processor = get_target_fingerprint(device)
    backend = (device.device_kind, device.client.platform_version, jax.device_count())
    stamps = [(file.st_mtime_ns, file.st_size) for file in files]
    return repr((_SOURCE_AT_IMPORT, versions, stamps, processor, backend))


def _serialize_cache_key(value: Any) -> str:
    """Text that identifies `value`, which holds no user code, in any process.

    Raises `TypeError` if there is no such text, as for a mesh of devices.
    """
    if isinstance(value, jax.tree_util.PyTreeDef):
        return _serialize_cache_key((value.node_data(), value.children()))
    if isinstance(value, tuple | list):
        return f"({','.join(map(_serialize_cache_key, value))})"
    if value is None or isinstance(value, bool | int | float | str | np.dtype):
        return repr(value)
    if isinstance(value, type | FunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    if is_equinox_marker(value):
        return _serialize_cache_key(type(value))
    raise TypeError(f"A value of type {type(value).__name__} cannot be part of a cache key.")


def path_for(identity: Any) -> Path | None:
    """Where the program that `identity` describes is kept, or None if it must not be."""
    if (home := folder()) is None or jax.process_count() > 1 or contains_user_code(identity):
        return None
    try:
        text, installation = _serialize_cache_key(identity), _installation()
    except (TypeError, jax.errors.JaxRuntimeError):
        return None
    # Tracing is what refuses a program that needs too much memory.
    gigabytes = device_memory() >> 30
    settings = (jax.config.values, os.environ.get("XLA_FLAGS"), gigabytes, installation, text)
    return home / f"{hashlib.sha256(repr(settings).encode()).hexdigest()}.program"


def read(path: Path) -> Any:
    """What `write` stored, or None if it is missing or damaged."""
    try:
        with path.open("rb") as file:
            digest, payload = file.read(_DIGEST_BYTES), file.read()
            if hashlib.sha256(payload).digest() != digest or not _is_private(path.stat()):
                return None
        path.touch()
    except OSError:
        return None
    return pickle.loads(payload)


def write(path: Path, item: Any) -> None:
    """Store `item`, and drop the least recently used programs past `MOST_BYTES`."""
    # Modules load on first use, so after an edit this process may run a mix of two versions.
    if _source_digest() != _SOURCE_AT_IMPORT:
        return
    payload = pickle.dumps(item)
    with contextlib.suppress(OSError):
        with replacing(path) as scratch:
            scratch.write_bytes(hashlib.sha256(payload).digest() + payload)
            scratch.chmod(0o600)
        kept, total = [(file.stat(), file) for file in path.parent.glob("*.program")], 0
        for status, file in sorted(kept, key=lambda pair: -pair[0].st_mtime_ns):
            if (total := total + status.st_size) > MOST_BYTES:
                file.unlink()
