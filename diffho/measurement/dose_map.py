"""The dose in each pixel of a grid."""

import math
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Scalar, add_at, cast, per_axis, safe_divide
from .._core.batching import sum_batches
from .._core.programs import compiled
from ..geometry import AbstractGeometry, Grid
from ..phantoms import AbstractPhantom
from ..phantoms.lines import total
from .collimation import Collimation
from .dose import KILOGRAMS, MILLIJOULES_PER_KEV, deposited
from .transport.medium import Medium, look_up
from .transport.plan import Plan
from .transport.response import Sampling
from .transport.source import NO_REPEATS, Source
from .transport.walk import AbstractTally, Step, transport_photons

if TYPE_CHECKING:
    from .base import AbstractMeasurement

Halves = Float[Array, "2 pixel"]

FANS = 64
# Points each way in a pixel that say how much of it holds matter, and the least that counts.
POINTS, LEAST_FILLED = 4, 0.25
# Less matter than this, in g/cm³, is what rounding leaves of a cavity.
LEAST_DENSITY = 1e-5


class _MapTally(AbstractTally[Halves]):
    """keV over density in each pixel, for the even and for the odd photons."""

    grid: Grid
    weights: Float[Array, "fan energy"]
    per_view: Float[Array, " view"]

    def zero(self) -> Halves:
        return jnp.zeros((2, self.grid.size), np.float32)

    def added(self, sums: Halves, step: Step, medium: Medium) -> Halves:
        emitted, grid, density = step.photons.emitted, self.grid, total(step.densities)
        counts, pixel = density > LEAST_DENSITY, (step.photons.sample % 2).astype(np.int32)
        for axis, size in zip(range(grid.ndim)[::-1], grid.shape, strict=True):
            pitch = per_axis(grid.pixel_size, grid.ndim)[axis]
            place = (step.point[axis] - grid.center[axis]) / pitch + size / 2
            counts &= (place >= 0) & (place < size)
            pixel = pixel * size + jnp.clip(place, 0, size - 1).astype(np.int32)
        weight = look_up(self.weights, emitted.cell)
        dose = weight * look_up(self.per_view, emitted.view) * deposited(step, medium) / density
        return add_at(sums.ravel(), pixel, jnp.where(counts, dose, 0)).reshape(sums.shape)

    def error(self, sums: Halves) -> Scalar:
        """The pixels' rms error over their rms value."""
        even, odd = sums
        signal = 4 * (even * odd).sum()
        return jnp.where(signal > 0, jnp.sqrt(jnp.square(even - odd).sum() / signal), jnp.inf)


def _filled(medium: Medium, grid: Grid) -> Float[Array, "*image"]:
    """The share of each pixel that holds matter."""
    line = (np.arange(POINTS, dtype=np.float32) + 0.5) / POINTS - 0.5
    offsets = np.stack(np.meshgrid(*[line] * grid.ndim), -1).reshape(-1, grid.ndim)

    def holds_matter(offset: Array) -> Array:
        shifts = offset[0] * grid.pixel_size
        point = per_axis([x + shifts[i] for i, x in enumerate(grid.coordinates())], 3, 0.0)
        profiles = [shape.profile(point) for shape in medium.shapes]
        density = total(medium.densities(profiles, jnp.float32(50)))
        return jnp.broadcast_to(density > LEAST_DENSITY, grid.shape).astype(np.float32)

    return sum_batches(holds_matter, jnp.asarray(offsets), 1) / len(offsets)


@compiled
def dose_map(
    model: "AbstractMeasurement",
    geometry: AbstractGeometry,
    background: AbstractPhantom,
    grid: Grid,
    sampling: Sampling,
) -> tuple[Float[Array, "*image"], Scalar]:
    """In mGy, with NaN in empty pixels, and its relative error."""
    emission, beam = model.emission(geometry), Collimation.of(geometry)
    plan, sent = Plan.from_emission(emission, beam, FANS), emission.per_view
    source = Source(beam, plan.energies, plan.cells, NO_REPEATS, emission.per_steradian)
    medium = Medium.of(background, ())
    tally = cast(_MapTally(grid, plan.weights, sent / sent.mean()), np.float32)
    sums, _ = transport_photons(cast(source, np.float32), medium, tally, *sampling)
    volume = math.prod(per_axis(grid.pixel_size, grid.ndim))
    volume *= beam.scanned_length() if grid.ndim == 2 else 1
    filled = _filled(medium, tally.grid)
    dose = safe_divide(sums.sum(0).reshape(grid.shape), filled)
    dose *= sent.sum() * (MILLIJOULES_PER_KEV / KILOGRAMS) / volume
    return jnp.where(filled >= LEAST_FILLED, dose, jnp.nan), tally.error(sums)
