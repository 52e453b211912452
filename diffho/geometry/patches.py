"""Rectangles of the detector that move from view to view, and the rays that reach them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.arrays import Real
from .tilted import norm
from .upright import Rays
from .views import Views

# A measurement with several energy channels puts their axis first.
PatchData = Float[Array, "*channel view row bin"]


class Patch(eqx.Module):
    """`shape` = (rows, bins) samples of each view, from its own first row and bin."""

    views: Views
    first_row: Int[Array, " view"]
    first_bin: Int[Array, " view"]
    shape: tuple[int, int] = eqx.field(static=True)

    @staticmethod
    def whole(views: Views) -> "Patch":
        zero = jnp.zeros_like(views.index)
        return Patch(views, zero, zero, (views.num_rows, views.num_bins))

    @property
    def data_shape(self) -> tuple[int, int, int]:
        return (len(self.views), *self.shape)

    def filled(self, values: Array) -> PatchData:
        """`values`, broadcast to each of its samples."""
        return jnp.broadcast_to(values, (*values.shape[:-3], *self.data_shape))

    def rows(self) -> Int[Array, "view row 1"]:
        return self.first_row[:, None, None] + np.arange(self.shape[0], dtype=np.int32)[:, None]

    def bins(self) -> Int[Array, "view 1 bin"]:
        return self.first_bin[:, None, None] + np.arange(self.shape[1], dtype=np.int32)

    def on_detector(self) -> Bool[Array, "view row bin"]:
        rows, bins, views = self.rows(), self.bins(), self.views
        return (rows >= 0) & (rows < views.num_rows) & (bins >= 0) & (bins < views.num_bins)

    def whole_rows(self) -> "Patch":
        """The whole length of the detector rows that this patch lies on."""
        shape = (self.shape[0], self.views.num_bins)
        return Patch(self.views, self.first_row, jnp.zeros_like(self.first_bin), shape)

    def from_whole_rows(self, values: PatchData) -> PatchData:
        """Values on `whole_rows`, as they lie on this patch, which is at least as long."""
        bins, length = values.shape[-1], self.shape[1]
        if bins == length:
            return values
        if values.ndim > 3:
            return jax.vmap(self.from_whole_rows)(values)
        # Copying whole rows is much faster than a gather of single values, and so is its transpose.
        padded = jnp.pad(values, ((0, 0), (0, 0), (length - bins, length - bins)))
        return jax.vmap(lambda rows, first: jax.lax.dynamic_slice_in_dim(rows, first, length, 1))(
            padded, self.first_bin + length - bins
        )

    def from_focal_point(self, up: Array, aside: Array) -> tuple["Patch", Real]:
        """This patch from another point of the focal spot, in mm across and along the rows.

        An arc's vectors bend it round that point, so with it comes how many bins each then moves.
        """
        views = self.views
        if views.is_upright:
            view = views.upright
            shift = jnp.stack([aside * view.cos, -aside * view.sin, up + 0 * view.cos], axis=1)
        else:
            along, across = (x / norm(x)[:, None] for x in (views.bin_step, views.row_step))
            shift = aside * along + up * across
        source = views.source + shift * views.source_weight[:, None]
        moved = views.with_source(source, is_upright=views.is_upright)
        patch = Patch(moved, self.first_row, self.first_bin, self.shape)
        if not views.is_arc:
            return patch, 0.0
        center = ((views.num_bins - 1) / 2 - view.middle_bin) * view.bin_spacing * view.convergence
        lag = jnp.cos(center)[:, None, None] - jnp.cos(self.rays().fan_angle)
        return patch, aside * lag / view.bin_size[:, None, None]

    def rays(self, up: Real = 0.0, aside: Real = 0.0) -> Rays:
        """One ray to each bin, which ends `up` rows and `aside` bins from its centre."""
        view = self.views.frames
        rows = self.rows() - view.middle_row[:, None, None] + up
        bins = self.bins() - view.middle_bin[:, None, None] + aside
        return view.rays(rows, bins)

    def paste(
        self, values: PatchData, source: "Patch", onto: Real = 0.0, trim: int = 0
    ) -> PatchData:
        """`values`, given on `source`, laid over `onto`, given on this patch.

        `trim` samples are left off each edge of `source` that is not an edge of the detector.
        """
        inside = jnp.array(True)
        for axis, wanted, first, whole in (
            (1, self.rows(), source.first_row[:, None, None], self.views.num_rows),
            (2, self.bins(), source.first_bin[:, None, None], self.views.num_bins),
        ):
            if whole == 1 and axis == 1:
                continue
            index, size = wanted - first, source.shape[axis - 1]
            inside &= (index >= trim * (first > 0)) & (index < size - trim * (first + size < whole))
            index = index.reshape(*[1] * (values.ndim - 3), *index.shape)
            values = jnp.take_along_axis(values, index, axis - 3, mode="clip")
        return jnp.where(inside, values, onto)
