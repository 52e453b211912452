"""Fan-beam and cone-beam scanners: circular, helical, tilted, or with a stationary detector."""

from collections.abc import Iterator
from typing import Any, ClassVar, final

import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.arrays import Real, Scalar, namespace, on_host
from .._core.fields import SCALAR_OR_VECTOR, choice, count, quantity
from .._core.parts import Part, Requirement
from .angles import TURN
from .base import MAX_BINS
from .gantry import AbstractGantry, turned
from .views import Views

# A table that moves no more than this many rows in the whole scan leaves it a circle.
STILL_TABLE = 0.1


class AbstractDistances(Part):
    """A base of its own, which puts these two fields first."""

    source_to_isocenter: Scalar = quantity("source to the axis of rotation", "mm", "positive")
    source_to_detector: Scalar = quantity("source to the detector's middle", "mm", "positive")


class AbstractDivergentBeam(AbstractGantry, AbstractDistances):
    """A source at source_to_isocenter·(sin t, cos t) for each angle t, facing a detector."""

    detector: str = choice(
        "flat; an arc centred on the source; or stationary: flat, and left where it is at angle 0",
        "flat",
        "arc",
        "stationary",
        kw_only=True,
    )

    def _tilt(self) -> Array | None:
        return None

    def _table(self) -> Float[Array, " view"] | None:
        """How far each view is moved along z."""
        return None

    def turns_upright(self) -> bool:
        return self.detector != "stationary" and self._tilt() is None

    def has_like_views(self) -> bool:
        return self.turns_upright() and np.ndim(self.offset) == np.ndim(self._rows()[2]) == 0

    def requirements(self) -> Iterator[Requirement]:
        name, xp = type(self).__name__, namespace(self)
        yield (
            self.source_to_detector >= self.source_to_isocenter,
            f"{name}.source_to_detector is less than source_to_isocenter, which puts the "
            "detector nearer than the isocentre. Both are measured from the source.",
        )
        if self.detector == "arc":
            yield (
                self.num_bins * self.bin_size < np.pi * self.source_to_detector,
                f"{name}.num_bins × bin_size makes an arc of half a circle or more.",
            )
        if self.detector == "stationary":
            yield (
                xp.all(xp.cos(self.angles) > 1e-3),
                f"{name}.angles must lie between −π/2 and π/2, in radians, for the source to face "
                'a detector="stationary". Give an arc, such as numpy.deg2rad(range(-15, 16, 2)).',
            )

    def views(self) -> Views:
        xp, (_, row_size, row_offset) = namespace(self), self._rows()
        vector = turned(self.angles, self._tilt())
        source = vector(0.0, self.source_to_isocenter)
        if self.detector == "stationary":
            vector = turned(xp.zeros_like(self.angles))
        aside, reach = self.offset * self.bin_size, self.source_to_detector
        bin_step = vector(self.bin_size, 0.0)
        if self.detector == "arc":
            # An offset turns an arc about the source.
            sine, cosine = xp.sin(aside / reach), xp.cos(aside / reach)
            aside, reach = reach * sine, reach * cosine
            bin_step = vector(self.bin_size * cosine, self.bin_size * sine)
        center = vector(aside, self.source_to_isocenter - reach, row_offset * row_size)
        if (table := self._table()) is not None:
            shift = table[:, None] * np.array([0, 0, 1], table.dtype)
            source, center = source + shift, center + shift
        return Views.of(
            xp.arange(self.num_views, dtype=np.int32),
            source,
            xp.ones_like(self.angles),
            center,
            bin_step,
            vector(0.0, 0.0, row_size),
            shape=self.detector_shape,
            is_arc=self.detector == "arc",
            is_upright=self._tilt() is None,
        )

    def magnification(self) -> Real:
        return self.source_to_detector / self.source_to_isocenter

    def half_fan_offset(self) -> Array:
        return 0 * self.offset if self.detector == "stationary" else self.offset

    def any_angles(self) -> Views | None:
        return super().any_angles() if self.turns_upright() and self.table_feed == 0 else None

    def sees(self, point: tuple[Real, ...]) -> Bool[Array, ""]:
        if not self.turns_upright():
            return super().sees(point)
        xp = namespace(self, point)
        inside = xp.hypot(point[0], point[1]) < self.source_to_isocenter
        point = tuple(xp.where(inside, value, 0) for value in point[: self.ndim])
        return inside & self._always_sees(point)


@final
class FanBeam(AbstractDivergentBeam):
    """One row of bins in the plane z = 0. Data are indexed [view, bin]."""

    ndim: ClassVar[int] = 2  # type: ignore[misc]
    table_feed: ClassVar[float] = 0.0  # type: ignore[misc]

    row_size: Scalar | None = quantity(
        "height of the row at the detector; left out, an ideal plane",
        "mm",
        "positive",
        default=None,
        kw_only=True,
    )

    @property
    def has_height(self) -> bool:
        return self.row_size is not None

    def _rows(self) -> tuple[int, Scalar, Real]:
        return 1, self.bin_size if self.row_size is None else self.row_size, 0.0


@final
class ConeBeam(AbstractDivergentBeam):
    """A fan beam with rows stacked along z. Data are indexed [view, row, bin].

    View t is moved to z = table_position + table_feed·(t − t₀)/2π, where t₀ is midway between the
    least and the greatest angle. A `tilt` turns a view about the line through the isocentre that
    runs along its rows, and lifts the source if it is positive.
    """

    ndim: ClassVar[int] = 3  # type: ignore[misc]

    num_rows: int = count("detector rows", MAX_BINS, kw_only=True)
    row_size: Scalar = quantity("row pitch at the detector", "mm", "positive", kw_only=True)
    row_offset: Float[Array, "*#view"] = quantity(
        "detector shift along z, once or per view",
        "rows",
        shapes=SCALAR_OR_VECTOR,
        default=0.0,
        kw_only=True,
    )
    table_feed: Scalar = quantity(
        "the source's travel along z in one turn, for a helix", "mm", default=0.0, kw_only=True
    )
    table_position: Scalar = quantity(
        "z of the isocentre at the middle of the scan", "mm", default=0.0, kw_only=True
    )
    tilt: Float[Array, "*#view"] | None = quantity(
        "angle of the source above the plane, once or per view",
        "rad",
        shapes=SCALAR_OR_VECTOR,
        default=None,
        kw_only=True,
    )

    @property
    def has_height(self) -> bool:
        return True

    def _rows(self) -> tuple[int, Scalar, Real]:
        return self.num_rows, self.row_size, self.row_offset

    def _per_view(self) -> dict[str, Real | None]:
        return super()._per_view() | {"tilt": self.tilt}

    def _tilt(self) -> Array | None:
        return self.tilt

    def _table(self) -> Float[Array, " view"]:
        middle = (self.angles.min() + self.angles.max()) / 2
        return self.table_position + self.table_feed * (self.angles - middle) / TURN

    def implied(self) -> tuple[str, ...]:
        position = on_host(self.table_position)
        return ("table_position",) if position is not None and not np.any(position) else ()

    def completed(self) -> dict[str, Any]:
        if self.tilt is not None and self.detector != "flat":
            raise ValueError(
                f'ConeBeam.tilt needs detector="flat"; got "{self.detector}". An Orbit can move '
                "the source alone."
            )
        return super().completed()

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        if self.tilt is not None:
            yield (
                abs(self.tilt).max() <= np.pi / 2,
                "ConeBeam.tilt must lie between −π/2 and π/2. Convert degrees with numpy.deg2rad.",
            )
            xp = namespace(self)
            yield (
                xp.all(self.source_to_isocenter + self._table() * xp.sin(self.tilt) > 0),
                "ConeBeam.table_position or table_feed puts the origin behind a tilted source. "
                "Shift the scan and the object together, towards z = 0.",
            )

    def leaves_circle(self) -> dict[str, Bool[Array, ""] | bool]:
        travel = namespace(self).ptp(self._table()) * self.magnification()
        is_tilted = self.tilt is not None and abs(self.tilt).max() > 1e-4
        return {"is tilted": is_tilted, "is a helix": travel > STILL_TABLE * self.row_size}

    def remarks(self) -> dict[str, str]:
        known = on_host(self)
        if known is None or np.ndim(known.table_feed) or known.table_feed == 0:
            return {}
        return {"table_feed": f"pitch {known.pitch:.3g}"}
