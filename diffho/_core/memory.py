"""Refusing work that cannot fit, before anything is allocated."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

_PROCESS = Path("/proc/self")
# By file system: version 2 of control groups, and version 1.
_LIMIT_FILES = {"cgroup2": "memory.max", "cgroup": "memory.limit_in_bytes"}


class TooLargeError(MemoryError, ValueError):
    """A problem needs more memory than this process may use."""


def require_memory(needed: float, what: str, cure: str, *, on_host: bool = False) -> None:
    """Refuse `needed` bytes of JAX arrays, or with `on_host` of NumPy arrays, that cannot fit."""
    if needed > (available := host_memory() if on_host else device_memory()):
        raise TooLargeError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, and this process may use "
            f"{available / 1e9:,.1f} GB. {cure}"
        )


def device_memory() -> int:
    """Bytes on the default device."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics["bytes_limit"] if "bytes_limit" in statistics else host_memory()


def host_memory() -> int:
    """Bytes of main memory, within the limits of a container, a batch job or `ulimit -v`."""
    return int(min(_granted_memory(), _free_address_space()))


def _free_address_space() -> float:
    if sys.platform != "win32":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            # Libraries and threads map gigabytes that they never touch, and this limit counts them.
            return max(limit - psutil.Process().memory_info().vms, 0)
    return math.inf


@functools.cache
def _granted_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for file in _limit_files():
        # The file is missing, or says "max", where there is no limit.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
        # Version 1 also states the limit of ancestors that a container cannot see.
        with contextlib.suppress(OSError, ValueError):
            words = file.with_name("memory.stat").read_text().split()
            limits.append(int(words[words.index("hierarchical_memory_limit") + 1]))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Those of this process's control group and of every group above it."""
    try:
        memberships, mounts = (
            (_PROCESS / name).read_text(errors="surrogateescape").splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    groups = {
        "cgroup" if controllers else "cgroup2": Path(group)
        for _, controllers, group in (line.split(":", 2) for line in memberships)
        if not controllers or "memory" in controllers.split(",")
    }
    for line in mounts:
        mount, _, source = line.partition(" - ")
        kind, options = source.split(" ")[0], source.split(" ")[-1]
        if kind in groups and (kind == "cgroup2" or "memory" in options.split(",")):
            # A container has only its own part of the tree mounted, from `root` down. The
            # backslashes in systemd's names are escaped here.
            root, folder = (name.replace("\\134", "\\") for name in mount.split(" ")[3:5])
            own = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
            yield from (Path(folder, group, _LIMIT_FILES[kind]) for group in (own, *own.parents))
