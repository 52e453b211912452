"""Sharing a CPU's cores between XLA, LAPACK and our own calls."""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import threadpoolctl

T = TypeVar("T")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _libraries() -> threadpoolctl.ThreadpoolController:
    import scipy.linalg  # noqa: F401  JAX borrows SciPy's LAPACK, which must be loaded to be found.

    return threadpoolctl.ThreadpoolController()


class _SerialLapack:
    """The limit is the whole process's, so the last thread to leave is the one that lifts it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = _libraries().limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


_serial = _SerialLapack()


def serial_lapack(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Keep LAPACK to one thread for a while: its idle threads spin, and starve XLA's."""
    return _serial if enabled else contextlib.nullcontext()


_worker = threading.local()


def stop_if_asked() -> None:
    """Ctrl-C reaches only the main thread. This passes it on to the workers of `in_threads`."""
    if getattr(_worker, "stop", None) is not None and _worker.stop.is_set():
        raise KeyboardInterrupt


def in_threads(function: Callable[[int], T], items: Sequence[int], workers: int) -> Iterator[T]:
    """`map`, with up to `workers` calls at once. The first runs alone, since it compiles."""
    with serial_lapack(workers > 1):
        yield from map(function, items if workers == 1 else items[:1])
        if workers == 1:
            return
        pending: collections.deque[Future[T]] = collections.deque()
        stop = threading.Event()
        pool = ThreadPoolExecutor(workers, initializer=lambda: setattr(_worker, "stop", stop))
        try:
            for item in items[1:]:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)
