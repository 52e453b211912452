"""Filtered backprojection for a helix."""

from collections.abc import Iterator
from typing import ClassVar, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core.arrays import Scalar, namespace, on_host, one_or_nan
from .._core.fields import quantity
from .._core.parts import Requirement
from .._core.status import Fault, Status
from ..geometry import AbstractGeometry, ConeBeam, Grid
from ..geometry.helix import Helix
from ..measurement import Scan
from .convolution import Convolution, hilbert_kernel, ramp_kernel
from .fbp import AbstractRowFiltered, clears_source
from .helical_backprojection import HelicalBackprojector, Sharing
from .operator import FilteredBackprojection

# A detector that is offset by more than this share of its length is a half fan.
MOST_OFFSET = 0.1
# The widest gap between views, in radians, across which the weights still change smoothly.
WIDEST_STEP = np.deg2rad(20.5).item()
# The heights at which each edge of a grid is tested for missing rays.
TESTED_HEIGHTS = 24


@final
class HelicalFBP(AbstractRowFiltered):
    """FDK in which the rays that pass through a voxel along one line in the plane share it.

    A ray's share w falls smoothly to zero at the first and last row. It differs from voxel to
    voxel, so it is applied after the filter. A second term, ∂w/∂t times the Hilbert transform of
    the row, then keeps the image exact for any object that is uniform along z.
    """

    taper: Scalar = quantity(
        "share of the rows over which a ray's weight falls to zero",
        sign="positive",
        default=0.3,
        kw_only=True,
    )

    is_local: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        yield self.taper <= 1, "HelicalFBP.taper is a share of the rows, and must be at most 1."

    def check(self, geometry: AbstractGeometry, grid: Grid) -> None:
        if geometry.ndim == 2:
            raise ValueError("HelicalFBP is for a ConeBeam; reconstruct a scan in 2-D with FBP.")
        if not isinstance(geometry, ConeBeam) or not geometry.turns_upright():
            raise ValueError(
                "HelicalFBP is for a ConeBeam with a table_feed, without a tilt or a stationary "
                f"detector. Reconstruct this {type(geometry).__name__} with PWLS, which serves "
                "every orbit, or with FDK if it stays in one plane."
            )
        super().check(geometry, grid)
        if (known := on_host((geometry, grid))) is None:
            return
        for holds, message in _conditions(*known):
            if not holds:
                raise ValueError(message)
        helix = Helix.of(known[0])
        if not helix.covers(_edges(known[1]), int(helix.half_turns())):
            raise ValueError(_unseen(helix, *known))

    def operator(self, scan: Scan, grid: Grid) -> FilteredBackprojection:
        geometry, views, layout = scan.geometry, scan.views, scan.layout
        assert isinstance(geometry, ConeBeam)
        helix, overhang = Helix.of(geometry), max(layout.overhang)
        window, patch, lead, fits = self._windows(scan, grid)
        fits &= helix.half_turns() < layout.half_turns + 1
        valid = helix.covers(_edges(grid), layout.half_turns) & clears_source(geometry, grid)
        for holds, _ in _conditions(geometry, grid):
            valid &= holds

        def convolution(kernel: Array) -> Convolution:
            kernel = kernel if kernel.ndim == 1 else kernel[views.index]
            return Convolution.of(kernel, lead, (window.shape[1], patch.shape[1]))

        spans = abs(jnp.asarray(jnp.gradient(geometry.angles)))[views.index, None, None]
        if scan.measurement is None:
            # Outside a study nothing reads the status.
            spans *= one_or_nan(fits & valid, spans)
        return FilteredBackprojection(
            patch,
            grid,
            status=Status.of({Fault.OUTGREW_LAYOUT: fits, Fault.INVALID: valid | ~fits}),
            ray_weights=jnp.broadcast_to(spans, (len(views), 1, patch.shape[1])),
            convolution=convolution(ramp_kernel(self.filter, scan.all_views, overhang)),
            hilbert=convolution(hilbert_kernel(self.filter, scan.all_views, overhang)),
            secants=1 / jnp.cos(patch.rays().fan_angle.clip(-1.55, 1.55)) if views.is_arc else None,
            row_taps=self._row_taps(spans.dtype),
            backprojector=HelicalBackprojector.of(
                window,
                grid,
                geometry.angles[views.index],
                Sharing(helix, self.taper, layout.half_turns),
                overhangs=overhang > 0,
            ),
            adds_hu_term=False,
            factored_samples=0,
        )


def _conditions(geometry: ConeBeam, grid: Grid) -> Iterator[tuple[Bool[Array, ""], str]]:
    xp, steps = namespace(geometry), geometry.angles[1:] - geometry.angles[:-1]
    yield (
        (xp.all(steps > 0) | xp.all(steps < 0))
        & xp.all(abs(steps) < WIDEST_STEP)
        & (len(steps) > 0),
        "HelicalFBP needs geometry.angles that keep rising or keep falling, by 20° a view at most, "
        "and go on past 2π. PWLS takes any views.",
    )
    yield (
        abs(geometry.offset).max() <= max(MOST_OFFSET * geometry.num_bins, 2),
        "geometry.offset makes a half fan, which HelicalFBP cannot weight. Use PWLS.",
    )


def _edges(grid: Grid) -> Array:
    """Points along the grid's four upright edges and its middle, as [3, point]."""
    xp, (x, y, z) = namespace(grid), grid.axes()
    slab = 0.0 if grid.slice_thickness is None else grid.slice_thickness / 2
    shares = np.linspace(0, 1, TESTED_HEIGHTS, dtype=z.dtype)[:, None]
    heights = z[0] - slab + shares * (z[-1] - z[0] + 2 * slab)
    xs = xp.stack([x[0], x[0], x[-1], x[-1], grid.center[0]])
    ys = xp.stack([y[0], y[-1], y[0], y[-1], grid.center[1]])
    return xp.stack(xp.broadcast_arrays(xs, ys, heights)).reshape(3, -1)


def _unseen(helix: Helix, geometry: ConeBeam, grid: Grid) -> str:
    """Why some direction through the grid has no ray, for NumPy leaves."""
    length = helix.end - helix.start
    endless = helix._replace(start=helix.start - 1e6, end=helix.end + 1e6)
    if helix.rise != 0 and not endless.covers(_edges(grid), int(endless.half_turns())):
        return (
            f"The pitch of {abs(geometry.pitch):.3g} leaves part of the ROI unseen from some "
            "directions. Lower geometry.table_feed, or add rows."
        )
    z, half_travel = grid.axes()[2], abs(helix.rise) * length / 2
    return (
        f"The scan leaves part of the ROI unseen from some directions: at a pitch of "
        f"{abs(geometry.pitch):.3g} the source turns {np.rad2deg(length):.0f}° and moves from "
        f"z = {helix.table_position - half_travel:.5g} to {helix.table_position + half_travel:.5g} "
        f"mm, and the ROI runs from z = {z[0]:.5g} to {z[-1]:.5g} mm. Give geometry.angles more "
        "turns, change geometry.table_position, or shorten or move the ROI."
    )
