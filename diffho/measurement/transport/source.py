"""Where photons start, and the cells of view, fan angle and energy in which they are tallied."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from ..._core.arrays import take
from ...geometry.upright import Vector
from ...phantoms.lines import dot
from ..collimation import Collimation
from ..spectra import PerEnergy

# Energies are drawn from a list this long, in which each appears at least once.
ENERGY_SLOT_COUNT = 2048
# The angles between two fan nodes at which a bowtie is evaluated.
FAN_QUADRATURE_POINTS = 4


class Cells(eqx.Module):
    """The nodes of fan angle and energy. A photon's fan node is one of its two nearest."""

    fan_limits: Float[Array, "2"]
    slots: Int[Array, " slot"]
    # The probability of each energy.
    importance: PerEnergy
    fan_count: int = eqx.field(static=True)

    @staticmethod
    def from_beam(beam: Collimation, importance: PerEnergy, fan_count: int) -> "Cells":
        # A derivative moves the fan's edges a little, and the nodes must still cover them.
        low, high = beam.fan_limits()
        limits = jnp.stack([low, high]) + (high - low + 1e-6) * np.array([-0.03, 0.03], low.dtype)
        shares = importance / importance.sum() * (ENERGY_SLOT_COUNT - len(importance)) + 1
        slots = (np.arange(ENERGY_SLOT_COUNT)[:, None] + 0.5 > jnp.cumsum(shares)[:-1]).sum(1)
        counts = (slots[:, None] == np.arange(len(importance))).sum(0)
        probabilities = counts.astype(low.dtype) / ENERGY_SLOT_COUNT
        return Cells(limits, slots.astype(np.int32), probabilities, fan_count)

    @property
    def shape(self) -> tuple[int, int]:
        return self.fan_count, len(self.importance)

    def get_fan_quadrature(self) -> tuple[Float[Array, " point"], Float[np.ndarray, "fan point"]]:
        """Fan angles, and the matrix from a function's values there to its nodal values."""
        low, high = self.fan_limits
        fractions, matrix = (x.astype(low.dtype) for x in _build_fan_projection(self.fan_count))
        return jnp.arctan(low + (high - low) * fractions), matrix


@functools.cache
def _build_fan_projection(fan_count: int) -> tuple[np.ndarray, np.ndarray]:
    """A least-squares fit by linear interpolation, whose residual has no mean near any node."""
    if fan_count == 1:
        return np.full(1, 0.5), np.ones((1, 1))
    offsets, weights = np.polynomial.legendre.leggauss(FAN_QUADRATURE_POINTS)
    positions = (np.arange(fan_count - 1)[:, None] + (offsets + 1) / 2).ravel()
    basis = np.maximum(1 - abs(positions - np.arange(fan_count)[:, None]), 0)
    weighted = basis * np.tile(weights, fan_count - 1)
    return positions / (fan_count - 1), np.linalg.solve(weighted @ basis.T, weighted)


class Repeats(NamedTuple):
    """Each sample is emitted `per_sample` times, from views that are evenly spaced in index.

    With `is_correlated` the repeats use the same random numbers. Views that see the same scene then
    get the same tally, so their differences hold no noise that an optimiser could fit.
    """

    per_sample: UInt32[Array, ""] | np.uint32
    is_correlated: Bool[Array, ""] | np.bool_


NO_REPEATS = Repeats(np.uint32(1), np.True_)


class Emitted(NamedTuple):
    origin: Vector
    direction: Vector
    energy: Float[Array, " photon"]
    # The real photons that it stands for, for each that its view sends at its energy.
    worth: Float[Array, " photon"]
    view: Int[Array, " photon"]
    # The flat index of its fan node and its energy.
    cell: Int[Array, " photon"]


class Source(eqx.Module):
    """Photons are even over the detector. With `per_steradian` they count by solid angle."""

    beam: Collimation
    energies: PerEnergy
    cells: Cells
    repeats: Repeats
    per_steradian: bool = eqx.field(static=True)

    def emit(
        self, uniforms: list[Float[Array, " photon"]], repeat_index: UInt32[Array, " photon"]
    ) -> Emitted:
        cells, view_count = self.cells, len(self.beam.diverges)
        u, pick_energy, pick_view, v, pick_fan = uniforms
        offset = jnp.minimum((pick_view * view_count).astype(np.uint32), view_count - 1)
        view = ((repeat_index * view_count + offset) // self.repeats.per_sample).astype(np.int32)
        cell = line = take(cells.slots, (pick_energy * ENERGY_SLOT_COUNT).astype(np.int32))
        beam = self.beam[view]
        origin, reach = beam.ray(u - 0.5, v - 0.5)
        inverse = 1 / jnp.sqrt(dot(reach, reach))
        worth = take(1 / cells.importance, line)
        worth *= beam.solid_angle(reach) if self.per_steradian else 1
        if (last := cells.fan_count - 1) > 0:
            low, high = cells.fan_limits
            fan = (beam.fan_slope(reach) - low) * (last / (high - low)) + pick_fan
            cell += jnp.clip(fan, 0, last).astype(np.int32) * len(self.energies)
        x, y, z = (part * inverse for part in reach)
        return Emitted(origin, (x, y, z), take(self.energies, line), worth, view, cell)
