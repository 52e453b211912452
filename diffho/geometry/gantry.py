"""What the scanners that turn about z share, and the parallel beam."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self, final

import numpy as np
from jaxtyping import Array, Bool, Float

from .._core import paths
from .._core.arrays import Real, Scalar, is_traced, namespace, on_host, to_device
from .._core.fields import SCALAR_OR_VECTOR, VECTOR, count, quantity
from .angles import TURN, respaced
from .base import (
    MAX_BINS,
    MAX_VIEWS,
    AbstractGeometry,
    automatic_subsamples_field,
    subsamples_field,
)
from .tilted import PerViewVector
from .views import Views

# Angles that span this much, in coarse steps, are taken for degrees given by mistake.
DEGREE_LIKE_SPAN = 40
# The steps, in radians, that count as coarse on a circle and on a helix.
COARSE_STEP, COARSE_HELICAL_STEP = 0.05, 0.45
# A detector that is offset by no more than this many bins is weighted as a centred one.
CENTRED = 1.0

# Sizes come from this many angles round the circle, and so hold for any view angles.
_ANY_ANGLES = np.linspace(0, TURN, 96, endpoint=False)


def turned(angles: Array, tilt: Real | None = None) -> Callable[..., PerViewVector]:
    """The function from (across, toward, up), in each view's own axes, to (x, y, z)."""
    xp = namespace(angles, tilt)
    sin, cos, zero = xp.sin(angles), xp.cos(angles), xp.zeros_like(angles)

    def vector(across: Real, toward: Real, up: Real = 0.0) -> PerViewVector:
        if tilt is not None:
            lift, level = xp.sin(tilt), xp.cos(tilt)
            toward, up = toward * level - up * lift, up * level + toward * lift
        parts = [across * cos + toward * sin, toward * cos - across * sin, zero + up]
        return xp.stack(parts, axis=1)

    return vector


class AbstractGantry(AbstractGeometry):
    """Rays that come from the direction (sin t, cos t), for each angle t."""

    num_views: int = count("views; may be left out if angles is given", MAX_VIEWS, default=None)
    num_bins: int = count("detector bins in a row", MAX_BINS, kw_only=True)
    bin_size: Scalar = quantity("bin pitch at the detector", "mm", "positive", kw_only=True)
    offset: Float[Array, "*#view"] = quantity(
        "detector shift along a row, once or per view",
        "bins",
        shapes=SCALAR_OR_VECTOR,
        default=0.0,
        kw_only=True,
    )
    subsamples: int | None = subsamples_field()
    automatic_subsamples: bool | None = automatic_subsamples_field()
    angles: Float[Array, " view"] = quantity(
        "view angles; evenly spaced round the circle if left out",
        "rad",
        shapes=VECTOR,
        default=None,
        kw_only=True,
    )

    @property
    def detector_shape(self) -> tuple[int, int]:
        return self._rows()[0], self.num_bins

    @abc.abstractmethod
    def _rows(self) -> tuple[int, Scalar, Real]:
        """The number, size and offset of the rows. A scanner in 2-D has one."""

    def _per_view(self) -> dict[str, Real | None]:
        return {"angles": self.angles, "offset": self.offset, "row_offset": self._rows()[2]}

    def completed(self) -> dict[str, Any]:
        name = type(self).__name__
        if self.num_views is None and self.angles is None:
            raise ValueError(f"{name} needs num_views or angles.")
        views = self.num_views or len(self.angles)
        for field, values in self._per_view().items():
            if values is not None and np.ndim(values) and np.size(values) != views:
                raise ValueError(f"{name}.{field} has {np.size(values)} values for {views} views.")
        known = on_host(self.angles)
        step = COARSE_STEP if on_host(self.table_feed) == 0 else COARSE_HELICAL_STEP
        if known is not None and np.ptp(known) >= max(DEGREE_LIKE_SPAN, views * step):
            raise ValueError(
                f"{name}.angles span {np.ptp(known):.4g}, and must be in radians. Convert degrees "
                "with numpy.deg2rad; if they are radians over many turns of a circle, take them "
                "modulo 2π."
            )
        angles = TURN * np.arange(views) / views if self.angles is None else self.angles
        return {"num_views": views, "angles": to_device(angles, self.bin_size.dtype)}

    def rebuilt(self, changes: dict[str, Any]) -> Self:
        if "angles" in changes:
            stale = {} if changes["angles"] is None else {"num_views": None}
            return super().rebuilt(stale | changes)
        if "num_views" not in changes:
            return super().rebuilt(changes)
        views = self.converted("num_views", changes["num_views"])
        angles = self.angles if is_traced(self.angles) else np.asarray(self.angles)
        return super().rebuilt(changes | {"angles": views and respaced(angles, views)})  # type: ignore[arg-type]

    def pitches(self) -> tuple[Scalar, ...]:
        return (self.bin_size, self._rows()[1])[: self.ndim - 1]

    def ray_spacing(self) -> Scalar:
        return namespace(self).maximum(self.bin_size, self._rows()[1]) / self.magnification()

    def half_fan_offset(self) -> Array:
        return self.offset

    def leaves_circle(self) -> dict[str, Bool[Array, ""] | bool]:
        return {}

    def any_angles(self) -> Views | None:
        circle = {"angles": _ANY_ANGLES, "num_views": len(_ANY_ANGLES), "offset": 0.0}
        circle |= {"row_offset": 0.0} if self.ndim == 3 else {}
        return paths.replace(self, circle, validate=False).views()

    def is_even_scan(self) -> bool:
        if is_traced((self.angles, self.offset)):
            return False
        angles, offset = np.asarray(self.angles), np.asarray(self.offset)
        even = (TURN * np.arange(self.num_views) / self.num_views).astype(angles.dtype)
        return bool(np.array_equal(angles, even) and abs(offset).max() <= CENTRED)

    def _always_sees(self, point: tuple[Real, ...]) -> Bool[Array, ""]:
        """Whether a point is on the detector in every view, or on a helix in some view's rows.

        An offset detector also measures the lines past its short side, from across the circle.
        """
        xp, (row, bin) = namespace(self, point), self.locate(point[: self.ndim])
        rows, aside = self._rows()[0], bin - (self.num_bins - 1) / 2 + self.offset
        shift = (xp.max(self.offset) + xp.min(self.offset)) / 2
        on_row = abs(aside - self.offset) <= self.num_bins / 2
        on_row |= (abs(aside + self.offset) <= self.num_bins / 2) & (abs(shift) > CENTRED)
        in_rows = abs(row - (rows - 1) / 2) <= rows / 2
        return xp.all(on_row & (in_rows | (self.table_feed != 0))) & xp.any(in_rows)


@final
class ParallelBeam(AbstractGantry):
    """Parallel rays. Data are indexed [view, bin], or with `num_rows` [view, row, bin]."""

    table_feed: ClassVar[float] = 0.0  # type: ignore[misc]

    num_rows: int | None = count(
        "detector rows; left out, one row in the plane z = 0", MAX_BINS, default=None, kw_only=True
    )
    row_size: Scalar | None = quantity(
        "row pitch; left out, bin_size, or without num_rows an ideal plane",
        "mm",
        "positive",
        default=None,
        kw_only=True,
    )
    row_offset: Float[Array, "*#view"] | None = quantity(
        "detector shift along z, once or per view",
        "rows",
        shapes=SCALAR_OR_VECTOR,
        default=None,
        kw_only=True,
    )

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return 2 if self.num_rows is None else 3

    @property
    def has_height(self) -> bool:
        return self.num_rows is not None or self.row_size is not None

    @property
    def is_parallel(self) -> bool:
        return True

    def _rows(self) -> tuple[int, Scalar, Real]:
        size = self.bin_size if self.row_size is None else self.row_size
        return self.num_rows or 1, size, 0.0 if self.row_offset is None else self.row_offset

    def completed(self) -> dict[str, Any]:
        if self.num_rows is None and self.row_offset is not None:
            raise ValueError("ParallelBeam.row_offset needs num_rows.")
        return super().completed()

    def magnification(self) -> Real:
        return 1.0

    def views(self) -> Views:
        xp, vector, (_, row_size, row_offset) = namespace(self), turned(self.angles), self._rows()
        return Views.of(
            xp.arange(self.num_views, dtype=np.int32),
            vector(0.0, 1.0),
            xp.zeros_like(self.angles),
            vector(self.offset * self.bin_size, 0.0, row_offset * row_size),
            vector(self.bin_size, 0.0),
            vector(0.0, 0.0, row_size),
            shape=self.detector_shape,
        )

    def sees(self, point: tuple[Real, ...]) -> Bool[Array, ""]:
        return self._always_sees(point)
