"""A sweep's partial results on disk, so that a killed run resumes."""

import hashlib
import time
import warnings
import zipfile

import jax
import numpy as np

from .._core.files import PathLike, replacing, writable

SAVE_EVERY_SECONDS = 2.0


class Checkpoint:
    """`table`, of which the first `done` columns are filled, for the run that `identity` names."""

    def __init__(self, path: PathLike | None, identity: str, table: np.ndarray) -> None:
        self.table, self.done = table, 0
        self._to_confirm: np.ndarray | None = None
        self._path = None if path is None else writable(path)
        self._fingerprint = hashlib.sha256(identity.encode()).hexdigest()
        self._due = time.monotonic() + SAVE_EVERY_SECONDS
        if self._path is None or not self._path.exists():
            return
        try:
            with self._path.open("rb") as file, np.load(file) as saved:
                fingerprint, finished = str(saved["fingerprint"]), saved["finished"]
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise ValueError(f"{path} is not a sweep's checkpoint. Choose another name.") from None
        if fingerprint != self._fingerprint:
            raise self._foreign()
        self._to_confirm, self.done = finished[:, -1], finished.shape[1] - 1
        self.table[:, : self.done] = finished[:, :-1]

    def _foreign(self) -> ValueError:
        return ValueError(
            f"The checkpoint {self._path} is from another study, sweep or version of diffho. "
            "Delete it, or choose another name."
        )

    def add(self, columns: np.ndarray) -> None:
        # A function is known only by its name, so the last saved point is computed again.
        if self._to_confirm is not None:
            if not np.allclose(columns[:3, 0], self._to_confirm[:3], 1e-4, 0, equal_nan=True):
                raise self._foreign()
            self._to_confirm = None
        self.table[:, self.done : self.done + columns.shape[1]] = columns
        self.done += columns.shape[1]
        if time.monotonic() > self._due:
            self.save()

    def save(self) -> None:
        start = time.monotonic()
        has_news = self.done and self._to_confirm is None
        if self._path is not None and has_news and jax.process_index() == 0:
            try:
                with replacing(self._path) as scratch, scratch.open("wb") as file:
                    done = self.table[:, : self.done]
                    np.savez(file, fingerprint=self._fingerprint, finished=done)
            except OSError as error:
                # A full disk must not cost the result as well.
                warnings.warn(f"The sweep goes on without its checkpoint. {error}", stacklevel=1)
        # A long table is saved less often, so that saving stays a small part of the run.
        self._due = time.monotonic() + max(SAVE_EVERY_SECONDS, 20 * (time.monotonic() - start))
