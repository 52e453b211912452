"""The per-view vectors to which every scanner lowers: the only geometry that kernels read."""

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Int

from .._core.arrays import Real
from .tilted import PerViewVector, TiltedViews
from .upright import PerView, UprightViews


class Views(eqx.Module):
    """Every leaf has one entry per view, so any slice of them is a `Views` too.

    Bin k of row r is centred at detector_center + (k − (N − 1)/2)·bin_step + (r − (R − 1)/2)·
    row_step. An arc has that centre and those steps in its middle, and bends round the source.

    The source is homogeneous: it lies at source/source_weight. A weight of 0 gives a parallel beam
    that comes from the direction `source`.
    """

    index: Int[Array, " view"]
    source: PerViewVector
    source_weight: PerView
    detector_center: PerViewVector
    bin_step: PerViewVector
    row_step: PerViewVector
    # The same vectors in each view's own axes, as the kernels read them.
    frames: UprightViews | TiltedViews
    num_rows: int = eqx.field(static=True)
    num_bins: int = eqx.field(static=True)

    @staticmethod
    def of(
        index: Int[Array, " view"],
        source: PerViewVector,
        source_weight: PerView,
        detector_center: PerViewVector,
        bin_step: PerViewVector,
        row_step: PerViewVector,
        *,
        shape: tuple[int, int],
        is_arc: bool = False,
        is_upright: bool = True,
    ) -> "Views":
        """Views with `shape` = (rows, bins). Upright ones have their rows stacked along z."""
        vectors = (source, source_weight, detector_center, bin_step, row_step)
        if is_upright:
            return Views(index, *vectors, UprightViews.of(*vectors, shape, is_arc), *shape)
        return Views(index, *vectors, TiltedViews.of(*vectors, shape), *shape)

    @property
    def is_upright(self) -> bool:
        """Whether the rows are stacked along z whatever the values, so the fast kernels apply."""
        return isinstance(self.frames, UprightViews)

    @property
    def is_arc(self) -> bool:
        return isinstance(self.frames, UprightViews) and self.frames.is_arc

    @property
    def upright(self) -> UprightViews:
        if not isinstance(self.frames, UprightViews):
            raise ValueError(
                "This needs a detector whose rows are stacked along z, which a ConeBeam with a "
                "tilt and an Orbit in 3-D do not promise."
            )
        return self.frames

    def with_source(self, source: PerViewVector, *, is_upright: bool) -> "Views":
        vectors = (self.source_weight, self.detector_center, self.bin_step, self.row_step)
        shape = (self.num_rows, self.num_bins)
        return Views.of(
            self.index, source, *vectors, shape=shape, is_arc=self.is_arc, is_upright=is_upright
        )

    def as_upright(self) -> "Views":
        """For vectors whose values are upright, the form that the fast kernels read."""
        return self if self.is_upright else self.with_source(self.source, is_upright=True)

    def locate(self, point: tuple[Real, ...]) -> tuple[PerView, PerView, Bool[Array, " view"]]:
        """The fractional row and bin of a point (x, y, z), and whether it is before the source."""
        frames, (x, y, z) = self.frames, point
        if isinstance(frames, TiltedViews):
            rows, bins, depth = frames.from_middle(point)
            return frames.middle_row + rows, frames.middle_bin + bins, depth > 0
        shadow = frames.shadow(x, y)
        return shadow.level_row + z * shadow.rows_per_mm, shadow.bin, shadow.rows_per_mm > 0

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, chosen: Int[Array, " chosen"]) -> "Views":
        return jax.tree.map(lambda leaf: leaf[chosen], self)
