"""A scanner that is given view by view, as vectors."""

from collections.abc import Iterator
from typing import Any, ClassVar, final

import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.arrays import Real, namespace, to_device
from .._core.fields import choice, count, quantity
from .._core.parts import Requirement
from .base import MAX_BINS, AbstractGeometry, automatic_subsamples_field, subsamples_field
from .tilted import PerViewVector, dot, norm
from .views import Views

VECTORS = ("sources", "detector_centers", "bin_steps", "row_steps")
PER_VIEW = ((None, 3),)
# Directions that are this close, in radians, are one.
ALIGNED = 1e-4
# The share by which the radius of a circle may vary. Filtered backprojection takes each view's own.
ROUND = 0.02


@final
class Orbit(AbstractGeometry):
    """Any source and flat detector in each view. Data are indexed [view, row, bin].

    Bin k of row r is centred at detector_centers + (k − (N − 1)/2)·bin_steps + (r − (R − 1)/2)·
    row_steps. Without `num_rows` the scan lies in the plane z = 0, and data are [view, bin].
    """

    table_feed: ClassVar[float] = 0.0  # type: ignore[misc]

    sources: PerViewVector = quantity(
        "each view's source, or if parallel the direction towards it", "mm", shapes=PER_VIEW
    )
    detector_centers: PerViewVector = quantity("the detector's middle", "mm", shapes=PER_VIEW)
    bin_steps: PerViewVector = quantity("from one bin to the next", "mm", shapes=PER_VIEW)
    row_steps: PerViewVector | None = quantity(
        "from one row to the next; left out, an ideal plane", "mm", shapes=PER_VIEW, default=None
    )
    num_bins: int = count("detector bins in a row", MAX_BINS, kw_only=True)
    num_rows: int | None = count(
        "detector rows; left out, one row in the plane z = 0", MAX_BINS, default=None, kw_only=True
    )
    parallel: bool = choice("whether each view's rays are parallel", False, True, kw_only=True)
    subsamples: int | None = subsamples_field()
    automatic_subsamples: bool | None = automatic_subsamples_field()

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return 2 if self.num_rows is None else 3

    @property
    def num_views(self) -> int:  # type: ignore[override]
        return self.sources.shape[-2]

    @property
    def angles(self) -> Float[Array, " view"]:  # type: ignore[override]
        """Each source's angle t about z, at which it lies towards (sin t, cos t)."""
        return namespace(self.sources).arctan2(self.sources[..., 0], self.sources[..., 1])

    @property
    def detector_shape(self) -> tuple[int, int]:
        return self.num_rows or 1, self.num_bins

    @property
    def has_height(self) -> bool:
        return self.row_steps is not None

    @property
    def is_parallel(self) -> bool:
        return self.parallel

    def _row_steps(self) -> PerViewVector:
        if self.row_steps is not None:
            return self.row_steps
        return norm(self.bin_steps)[:, None] * np.array([0, 0, 1], self.bin_steps.dtype)

    def completed(self) -> dict[str, Any]:
        if self.num_rows is not None and self.row_steps is None:
            raise ValueError("Orbit.num_rows needs row_steps.")
        given = {name: x for name in VECTORS if (x := getattr(self, name)) is not None}
        for name, vectors in given.items():
            if len(vectors) != self.num_views:
                raise ValueError(
                    f"Orbit.{name} has {len(vectors)} vectors for {self.num_views} sources."
                )
        return {name: to_device(x, self.sources.dtype) for name, x in given.items()}

    def requirements(self) -> Iterator[Requirement]:
        xp, row_steps = namespace(self), self._row_steps()

        def each(holds: Array, fault: str) -> Requirement:
            return xp.all(holds), fault.format(f"view {holds.argmin()}" if xp is np else "a view")

        yield each(norm(self.bin_steps) > 0, "Orbit.bin_steps is zero in {}.")
        yield each(norm(row_steps) > 0, "Orbit.row_steps is zero in {}.")
        normal = xp.cross(self.bin_steps, row_steps)
        yield each(
            norm(normal) > ALIGNED * norm(self.bin_steps) * norm(row_steps),
            "Orbit.bin_steps and row_steps are parallel in {}, so the detector has no area.",
        )
        if self.num_rows is None:
            heights = abs(self.sources[:, 2]) + abs(self.detector_centers[:, 2])
            yield each(
                (heights <= ALIGNED * norm(self.bin_steps))
                & self._is_upright()
                & (row_steps[:, 2] > 0),
                "Without num_rows an Orbit must lie in the plane z = 0, with row_steps up along z, "
                "and {} does not. Give num_rows for a scan in 3-D.",
            )
        central = self.sources if self.parallel else self.sources - self.detector_centers
        yield each(
            abs(dot(normal, central)) > ALIGNED * norm(normal) * norm(central),
            "Orbit.sources lies in the detector's plane in {}, so no ray crosses the detector.",
        )
        if not self.parallel:
            yield each(
                dot(normal, self.sources) * dot(normal, central)
                > ALIGNED * dot(normal, central) ** 2,
                "The origin lies level with or behind Orbit.sources in {}. Shift the orbit and the "
                "object together, to put the origin in or near the object.",
            )

    def views(self) -> Views:
        xp = namespace(self)
        return Views.of(
            xp.arange(self.num_views, dtype=np.int32),
            self.sources,
            xp.full(self.num_views, not self.parallel, self.sources.dtype),
            self.detector_centers,
            self.bin_steps,
            self._row_steps(),
            shape=self.detector_shape,
            is_upright=self.num_rows is None,
        )

    def pitches(self) -> tuple[Real, ...]:
        """The means over the views."""
        return (norm(self.bin_steps).mean(), norm(self._row_steps()).mean())[: self.ndim - 1]

    def magnification(self) -> Real:
        return self.views().frames.magnification.mean()

    def ray_spacing(self) -> Real:
        frames = self.views().frames
        return namespace(self).maximum(frames.bin_spacing, frames.row_spacing).max()

    def half_fan_offset(self) -> Array:
        moves = norm(self.bin_steps - self.bin_steps[0]).max() > ALIGNED * norm(self.bin_steps[0])
        return moves * ((self.num_bins - 1) / 2 - self.views().frames.middle_bin)

    def _is_upright(self) -> Bool[Array, " view"]:
        rows = self._row_steps()
        is_level = abs(self.bin_steps[:, 2]) <= ALIGNED * norm(self.bin_steps)
        return is_level & (norm(rows[:, :2]) <= ALIGNED * norm(rows))

    def leaves_circle(self) -> dict[str, Bool[Array, ""] | bool]:
        xp, radii, heights = namespace(self), norm(self.sources[:, :2]), self.sources[:, 2]
        lift = abs(heights / norm(self.sources)).max() if self.parallel else xp.ptp(heights)
        return {
            "is tilted": ~xp.all(self._is_upright()),
            "has rows that run down z": xp.any(self._row_steps()[:, 2] < 0),
            "leaves one plane": lift > ALIGNED * (1 if self.parallel else radii.max()),
            "is not round": (xp.ptp(radii) > ROUND * radii.max()) & (not self.parallel),
        }
