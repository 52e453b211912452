"""What every scanner offers."""

import abc
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from .._core.arrays import Real, namespace, on_host, per_axis
from .._core.fields import choice, count
from .._core.parts import Part
from .views import Views

if TYPE_CHECKING:
    from .orbit import Orbit

MAX_VIEWS = 2_000_000
MAX_BINS = 65_536


def subsamples_field() -> Any:
    return count(
        "evenly spaced rays in a bin, each way; left out, a study integrates its signal over each",
        256,
        default=None,
        kw_only=True,
    )


def automatic_subsamples_field() -> Any:
    return choice(
        "true lets a study drop subsamples when they are too few", None, True, kw_only=True
    )


class _Attributes:
    """Each is a field in some scanners, and follows from the fields in others."""

    if TYPE_CHECKING:
        ndim: Any
        num_views: Any
        num_bins: Any
        angles: Any
        table_feed: Any
        subsamples: Any
        automatic_subsamples: Any


class AbstractGeometry(Part, _Attributes):
    """Views of a source and a detector, which lower to the vectors of `Views`."""

    @property
    @abc.abstractmethod
    def detector_shape(self) -> tuple[int, int]:
        """(rows, bins). A scanner in 2-D has one row."""

    @property
    def data_shape(self) -> tuple[int, ...]:
        """(views, bins), or (views, rows, bins) in 3-D."""
        return (self.num_views, *self.detector_shape[3 - self.ndim :])

    @property
    @abc.abstractmethod
    def has_height(self) -> bool:
        """Whether its rows have a height, and are not an ideal plane."""

    @property
    def is_parallel(self) -> bool:
        return False

    @property
    def pitch(self) -> Real:
        """`table_feed` over the beam's width at the isocentre."""
        return (
            self.table_feed * self.magnification() / (self.detector_shape[0] * self.pitches()[-1])
        )

    @abc.abstractmethod
    def views(self) -> Views: ...

    @abc.abstractmethod
    def pitches(self) -> tuple[Real, ...]:
        """A bin's width and, in 3-D, its height."""

    @abc.abstractmethod
    def magnification(self) -> Real:
        """From the isocentre to the detector."""

    @abc.abstractmethod
    def ray_spacing(self) -> Real:
        """The wider of a bin's sides at the isocentre, in mm."""

    @abc.abstractmethod
    def half_fan_offset(self) -> Array:
        """The detector's offset in bins, or zero if opposite views cannot stand in for its ends."""

    @abc.abstractmethod
    def leaves_circle(self) -> dict[str, Bool[Array, ""] | bool]:
        """Ways in which it may differ from an upright scan round z, and whether it does."""

    def has_like_views(self) -> bool:
        """Whether each view is known to be the first one, turned about z and moved along it."""
        return False

    def any_angles(self) -> Views | None:
        """For NumPy leaves: views whose shadows are as large as at any angles, or None."""
        return None

    def is_even_scan(self) -> bool:
        """Whether the views are known to be even round a circle, with a centred detector."""
        return False

    def rebuilt(self, changes: dict[str, Any]) -> Self:
        if "subsamples" in changes:
            changes = {"automatic_subsamples": None} | changes
        return super().rebuilt(changes)

    def locate(self, point: ArrayLike | tuple[Real, ...]) -> tuple[Array, Array]:
        """The fractional (row, bin) at which a point (x, y[, z]) lands in each view."""
        return self.views().locate(per_axis(point, 3, 0.0))[:2]

    def sees(self, point: tuple[Real, ...]) -> Bool[Array, ""]:
        """Whether a point lies in the field of view: on the detector in some view."""
        rows, bins = self.detector_shape
        row, bin, is_ahead = self.views().locate(per_axis(point[: self.ndim], 3, 0.0))
        lands = (abs(row - (rows - 1) / 2) <= rows / 2) & (abs(bin - (bins - 1) / 2) <= bins / 2)
        return namespace(lands).any(lands & is_ahead)

    def as_orbit(self) -> "Orbit":
        """The same rays, as vectors that can each be changed."""
        from .orbit import Orbit

        views = (on_host(self) or self).views()
        if views.is_arc:
            raise ValueError('An Orbit has a flat detector, so detector="arc" cannot become one.')
        orbit = Orbit(
            views.source,
            views.detector_center,
            views.bin_step,
            views.row_step if self.has_height else None,
            num_bins=self.num_bins,
            num_rows=views.num_rows if self.ndim == 3 else None,
            parallel=self.is_parallel,
            subsamples=self.subsamples,
            automatic_subsamples=self.automatic_subsamples,
        )
        return orbit.astype(np.dtype(self.angles.dtype))
