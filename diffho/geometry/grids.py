"""Where an image's pixels lie."""

import math
from typing import Any, final

import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Scalar, namespace, per_axis, spread
from .._core.fields import SCALAR_OR_POINT, count, quantity
from .._core.parts import Part
from .footprints import Envelope

MAX_PIXELS_PER_AXIS = 1_000_000


class AbstractRegion(Part):
    """What `Grid` and `ROI` share."""

    pixel_size: Float[Array, "*#axis"] = quantity(
        "pixel pitch, once or as (x, y[, z])",
        "mm",
        "positive",
        shapes=SCALAR_OR_POINT,
        kw_only=True,
    )
    slice_thickness: Scalar | None = quantity(
        "height over which each voxel averages; left out, it samples its centre",
        "mm",
        "positive",
        default=None,
        kw_only=True,
    )

    def _check_axes(self, ndim: int, *names: str) -> None:
        for name in names:
            if np.shape(getattr(self, name)) not in ((), (ndim,)):
                label = f"{type(self).__name__}.{name}"
                raise ValueError(f"{label} must have one value or {ndim} in {ndim}-D.")
        if ndim == 2 and self.slice_thickness is not None:
            raise ValueError(f"{type(self).__name__}.slice_thickness needs a cone beam.")


@final
class Grid(AbstractRegion):
    """Pixels fixed in the scanner, with index (n − 1)/2 at `center` on each axis."""

    shape: tuple[int, ...] = count("pixels as ([z,] y, x)", MAX_PIXELS_PER_AXIS, per_axis=True)
    center: Float[Array, " axis"] = quantity(
        "the middle, as (x, y[, z])", "mm", shapes=SCALAR_OR_POINT, default=0.0, kw_only=True
    )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def completed(self) -> dict[str, Any]:
        if not isinstance(self.shape, tuple):
            raise ValueError(f"Grid.shape must be (y, x) or (z, y, x); got {self.shape}.")
        self._check_axes(self.ndim, "pixel_size", "center")
        return {"center": spread(self.center, self.ndim)}

    def axes(self) -> tuple[Float[Array, " _"], ...]:
        """The pixel centres along x, y[, z], in mm."""
        xp = namespace(self)
        steps = per_axis(self.pixel_size, self.ndim)
        return tuple(
            self.center[axis] + (xp.arange(n, dtype=self.center.dtype) - (n - 1) / 2) * steps[axis]
            for axis, n in enumerate(self.shape[::-1])
        )

    def coordinates(self) -> tuple[Float[Array, "*#image"], ...]:
        """`axes`, each shaped to broadcast against an image."""
        return tuple(values.reshape(-1, *[1] * axis) for axis, values in enumerate(self.axes()))

    def envelope(self) -> Envelope:
        """A cylinder round every point that the pixels sample."""
        steps = per_axis(self.pixel_size, self.ndim)
        half = [step * (n - 1) / 2 for step, n in zip(steps, self.shape[::-1], strict=True)]
        slab = 0.0 if self.slice_thickness is None else self.slice_thickness / 2
        radius = namespace(self).hypot(*half[:2])
        return Envelope(self.center, radius, half[2] + slab if self.ndim == 3 else 0.0)

    def grid_shape(self, ndim: int) -> tuple[int, ...]:
        return self.shape

    def grid(self, position: Float[Array, " axis"]) -> "Grid":
        return self


@final
class ROI(AbstractRegion):
    """Pixels that follow the signal: pixel k is at position + (k − ⌈size/2⌉ + ½ + offset)·pitch.

    Offset 0 puts the signal on a pixel's corner and ½ on its centre, for any size.
    """

    size: int | tuple[int, ...] = count(
        "pixels a side, once or as (x, y[, z])", MAX_PIXELS_PER_AXIS, per_axis=True
    )
    offset: Float[Array, "*#axis"] = quantity(
        "shift from the signal; 0 puts it on a pixel's corner, 0.5 on a centre",
        "pixels",
        shapes=SCALAR_OR_POINT,
        default=0.0,
        kw_only=True,
    )

    def grid_shape(self, ndim: int) -> tuple[int, ...]:
        return per_axis(self.size, ndim)[::-1]

    def grid(self, position: Float[Array, " axis"]) -> Grid:
        """The pixels around a signal at `position`."""
        ndim = len(position)
        self._check_axes(ndim, "size", "pixel_size", "offset")
        sizes = per_axis(self.size, ndim)
        shift = np.array([-(n % 2) / 2 for n in sizes], position.dtype)
        return Grid.unchecked(
            shape=self.grid_shape(ndim),
            pixel_size=self.pixel_size,
            center=position + (shift + self.offset) * self.pixel_size,
            slice_thickness=self.slice_thickness,
        )
