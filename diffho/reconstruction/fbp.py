"""Filtered backprojection for fan and cone beams."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import namespace, on_host
from .._core.fields import VECTOR, choice, component, count, quantity
from .._core.parts import Requirement
from .._core.status import Fault, Status
from ..geometry import AbstractGeometry, Footprint, Grid, Patch
from ..measurement import Layout, Scan
from .backprojection import Backprojector
from .base import AbstractReconstruction
from .convolution import Convolution, ramp_kernel
from .filters import AbstractFilter, Ramp
from .operator import FilteredBackprojection
from .redundancy import REDUNDANCIES, mirrored_bins, ray_weights

DEFAULT_ROW_FILTER_REACH = 8
# The fraction of a row filter's squared kernel that may lie beyond the default reach.
MAX_TRUNCATED_ENERGY = 0.02


class AbstractFilteredBackprojection(AbstractReconstruction):
    filter: AbstractFilter = component("window along the rows", AbstractFilter, default=Ramp)

    def samples_read(self, geometry: AbstractGeometry, layout: Layout) -> int:
        rows, _, travel = layout.image_window(*geometry.detector_shape)
        return layout.views_read(geometry) * rows * (geometry.num_bins + travel)

    def _row_taps(self, dtype: np.dtype) -> Float[Array, " tap"] | None:
        return None

    def check(self, geometry: AbstractGeometry, grid: Grid) -> None:
        super().check(geometry, grid)
        _require_views("filter.values", self.filter.views(), geometry)
        if (known := on_host((geometry, grid))) is not None and not clears_source(*known):
            raise ValueError("The grid reaches the source's circle. Lower its size or pixel_size.")

    def _windows(self, scan: Scan, grid: Grid) -> tuple[Patch, Patch, Array, Array]:
        """The filtered bins that the pixels read, and the rows of data that make them.

        Each view's rows are shifted to put its window `lead` bins from their start. The last item
        is whether the layout has room for it all.
        """
        views, layout = scan.views, scan.layout
        before, after = layout.overhang
        rows, bins, travel = layout.image_window(views.num_rows, views.num_bins)
        if layout.windows == Layout().windows:
            whole = Patch.whole(views)
            window = Patch(views, whole.first_row, whole.first_bin - before, (rows, bins))
            return window, whole, jnp.int32(-before), jnp.array(True)
        footprint = Footprint.of(views, [grid.envelope()])
        margins = (self.row_margin() + layout.blur_margin, 0)
        window, fits = footprint.patch(views, (rows, bins), margins, layout.overhang)
        last_start = views.num_bins + after - bins
        lead = jnp.int32(last_start) if travel == last_start + before else window.first_bin.max()
        fits &= lead - window.first_bin.min() <= travel
        if not layout.is_even_scan:
            past_ends = (-footprint.low[1].min(), footprint.high[1].max() + 1 - views.num_bins)
            for pixels, data, room in zip(
                past_ends, mirrored_bins(scan.geometry), (before, after), strict=True
            ):
                fits &= jnp.minimum(pixels, data) <= room
        shape = (rows, views.num_bins + travel)
        return window, Patch(views, window.first_row, window.first_bin - lead, shape), lead, fits


def _require_views(name: str, views: int | None, geometry: AbstractGeometry) -> None:
    if views not in (None, geometry.num_views):
        raise ValueError(
            f"reconstruction.{name} is for {views} views, and geometry.num_views "
            f"is {geometry.num_views}."
        )


def clears_source(geometry: AbstractGeometry, grid: Grid) -> Array:
    """Whether every pixel lies inside the circle that the source travels, and before it."""
    xp, (x, y), view = (
        namespace(geometry, grid),
        grid.axes()[:2],
        geometry.views().as_upright().upright,
    )
    nearest = xp.maximum(x[0] * view.sin, x[-1] * view.sin) + xp.maximum(
        y[0] * view.cos, y[-1] * view.cos
    )
    is_inside = (abs(x).max() ** 2 + abs(y).max() ** 2) * view.convergence**2 < 1 + view.slant**2
    return xp.all(is_inside & (nearest * view.convergence < 1))


class AbstractRowFiltered(AbstractFilteredBackprojection):
    row_filter: AbstractFilter | None = component(
        "window across the rows, without a ramp", AbstractFilter, default=None, kw_only=True
    )
    row_filter_reach: int | None = count(
        f"rows each way at which row_filter's kernel is cut; left out, {DEFAULT_ROW_FILTER_REACH}",
        64,
        default=None,
        kw_only=True,
    )

    def _get_reach(self) -> int:
        return self.row_filter_reach or DEFAULT_ROW_FILTER_REACH

    def row_margin(self) -> int:
        return 0 if self.row_filter is None else self._get_reach()

    def _row_taps(self, dtype: np.dtype) -> Float[Array, " tap"] | None:
        if self.row_filter is None:
            return None
        kernel, reach = _compute_row_kernel(self.row_filter, dtype), self._get_reach()
        taps = kernel[abs(np.arange(-reach, reach + 1))]
        return taps / taps.sum()

    def check(self, geometry: AbstractGeometry, grid: Grid) -> None:
        if self.row_filter is not None and self.row_filter.views() is not None:
            raise ValueError("reconstruction.row_filter must be the same for every view.")
        if self.row_filter_reach is None and (concrete := on_host(self.row_filter)) is not None:
            _require_short_kernel(concrete)
        super().check(geometry, grid)


def _compute_row_kernel(window: AbstractFilter, dtype: np.dtype) -> Float[Array, " lag"]:
    return jnp.fft.irfft(window.sampled(2048, dtype))


def _require_short_kernel(window: AbstractFilter) -> None:
    """Refuse a concrete row filter that the default reach would turn into a different one."""
    with jax.ensure_compile_time_eval():
        kernel = np.asarray(_compute_row_kernel(window, np.dtype(np.float32)))
    energies = np.r_[kernel[0] ** 2, 2 * kernel[1 : len(kernel) // 2] ** 2].cumsum()
    reach = int(np.argmax(energies >= (1 - MAX_TRUNCATED_ENERGY) * energies[-1]))
    if reach > DEFAULT_ROW_FILTER_REACH:
        raise ValueError(
            f"reconstruction.row_filter has a kernel of {reach} rows each way, and the default "
            f"row_filter_reach is {DEFAULT_ROW_FILTER_REACH}. Set row_filter_reach, raise the "
            "filter's cutoff, or use the region's slice_thickness."
        )


class AbstractInOnePlane(AbstractFilteredBackprojection):
    """For a source that stays on a circle about z."""

    redundancy: str = choice(
        "auto: rays on one line share it; full: each counts half; parker: Parker's weights",
        *REDUNDANCIES,
        kw_only=True,
    )
    view_weights: Float[Array, " view"] | None = quantity(
        "relative weight of each view",
        "",
        "non-negative",
        shapes=VECTOR,
        default=None,
        kw_only=True,
    )

    adds_hu_term: ClassVar[bool] = False

    def requirements(self) -> Iterator[Requirement]:
        if self.view_weights is not None:
            yield self.view_weights.sum() > 0, f"{type(self).__name__}.view_weights are all zero."

    def check(self, geometry: AbstractGeometry, grid: Grid) -> None:
        name = type(self).__name__
        ways = {} if (known := on_host(geometry)) is None else known.leaves_circle()
        if way := next((way for way, leaves in ways.items() if leaves), None):
            helical = "HelicalFBP or " if way == "is a helix" else ""
            raise ValueError(
                f"{name} is for an upright scan on a circle about z, and this "
                f"{type(geometry).__name__} {way}. Reconstruct it with {helical}PWLS."
            )
        if known is not None:
            for holds, message in REDUNDANCIES[self.redundancy].list_requirements(known):
                if not holds:
                    raise ValueError(message)
        if self.view_weights is not None:
            _require_views("view_weights", len(self.view_weights), geometry)
        super().check(geometry, grid)

    def operator(self, scan: Scan, grid: Grid) -> FilteredBackprojection:
        upright = {"views": scan.views.as_upright(), "all_views": scan.all_views.as_upright()}
        scan = dataclasses.replace(scan, **upright)  # type: ignore[arg-type]
        views, layout = scan.views, scan.layout
        window, patch, lead, fits = self._windows(scan, grid)
        kernel = ramp_kernel(self.filter, scan.all_views, max(layout.overhang))
        kernel = kernel if kernel.ndim == 1 else kernel[views.index]
        mirrored = mirrored_bins(scan.geometry) if any(layout.overhang) else None
        valid = clears_source(scan.geometry, grid)
        for leaves in scan.geometry.leaves_circle().values():
            valid &= ~jnp.asarray(leaves)
        for holds, _ in REDUNDANCIES[self.redundancy].list_requirements(scan.geometry):
            valid &= holds
        sound = {Fault.OUTGREW_LAYOUT: fits, Fault.INVALID: valid}
        return FilteredBackprojection(
            patch,
            grid,
            status=Status.of(sound),
            ray_weights=ray_weights(
                scan, patch, redundancy=self.redundancy, view_weights=self.view_weights
            ),
            convolution=Convolution.of(kernel, lead, (window.shape[1], patch.shape[1])),
            row_taps=self._row_taps(kernel.dtype),
            backprojector=Backprojector.of(window, grid, mirrored),
            adds_hu_term=self.adds_hu_term,
            factored_samples=layout.factored_samples,
        )


@final
class FBP(AbstractInOnePlane):
    """Filtered backprojection in 2-D: cosine weight, windowed ramp, weighted backprojection."""

    def check(self, geometry: AbstractGeometry, grid: Grid) -> None:
        if geometry.ndim != 2:
            raise ValueError("FBP is for a scan in 2-D; reconstruct one with rows with FDK.")
        super().check(geometry, grid)


class AbstractFDK(AbstractRowFiltered, AbstractInOnePlane):
    def row_margin(self) -> int:
        return super().row_margin() + self.adds_hu_term

    def check(self, geometry: AbstractGeometry, grid: Grid) -> None:
        if geometry.ndim != 3:
            raise ValueError("FDK is for a scan with rows; reconstruct one in 2-D with FBP.")
        super().check(geometry, grid)


@final
class FDK(AbstractFDK):
    """Feldkamp, Davis and Kress: rows are filtered as in FBP and backprojected along the cone."""


@final
class HuFDK(AbstractFDK):
    """FDK with Hu's correction, which uses the measured Radon data that FDK leaves out.

    It adds −1/(4π²) ∫ z/L² · ∂/∂v ∫ g̃ du dt, for cosine-weighted data g̃ and depth L.
    """

    adds_hu_term: ClassVar[bool] = True

    def check(self, geometry: AbstractGeometry, grid: Grid) -> None:
        super().check(geometry, grid)
        if getattr(geometry, "detector", "flat") != "flat" or geometry.data_shape[1] < 2:
            raise ValueError("HuFDK needs a flat geometry.detector of two rows or more. Use FDK.")
