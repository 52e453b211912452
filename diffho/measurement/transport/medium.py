"""A phantom as photons meet it: where its surfaces are, and what lies between them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._core.arrays import Real, take
from ...geometry.upright import Vector
from ...phantoms import AbstractPhantom, AbstractShape
from ...phantoms.lines import along, total
from ...phantoms.voxel_lookup import sample_voxel
from ...phantoms.voxels import AbstractVoxels
from ..composition import Composition
from .cross_sections import CrossSections, cross_sections

# Further than any photon gets, in mm.
NEVER = 1e7
# A voxel is as good as opaque at this optical depth. More would only multiply the steps.
DEEPEST_DETAIL = 3.0
# Points on a line through a shape that is not uniform.
LINE_POINTS = 24
# In an image this many voxels wide, those points are too far apart to tell how it is interpolated.
MIN_NEAREST_SIZE = 3 * LINE_POINTS

PerPhoton = Float[Array, "*#node photon"]


def look_up(table: np.ndarray | Array, index: Int[Array, "..."] | np.ndarray) -> Array:
    return take(jnp.asarray(table).ravel(), index)


def _sample_profile(shape: AbstractShape, point: Vector) -> Array:
    if isinstance(shape, AbstractVoxels) and min(shape.values.shape[-2:]) >= MIN_NEAREST_SIZE:
        return sample_voxel(shape, point)[0]
    return shape.profile(point)


class Stretch(NamedTuple):
    """The part of a line from `start` to the next surface, and the shapes that it is in."""

    start: PerPhoton
    end: PerPhoton
    inside: list[Bool[Array, " photon"]]
    # Whether nothing but vacuum lies past its end.
    is_last: Bool[Array, " photon"]


class Medium(NamedTuple):
    """`amounts[shape][substance]` is in g/cm³. `markers` hold nothing, but bound the stretches."""

    shapes: tuple[AbstractShape, ...]
    markers: tuple[AbstractShape, ...]
    substances: tuple[str | None, ...]
    amounts: Float[Array, "shape substance"]
    extremes: list[tuple[Real, Real]]

    @staticmethod
    def of(phantom: AbstractPhantom, markers: Sequence[AbstractShape]) -> "Medium":
        shapes, substances, amounts = Composition.of(phantom)
        single = [tuple(x.astype(np.float32) for x in some) for some in (shapes, markers)]
        extremes = [shape.profile_range() for shape in single[0]]
        return Medium(single[0], single[1], substances, amounts.astype(np.float32), extremes)

    @property
    def tables(self) -> list[CrossSections]:
        return [cross_sections(name or "water") for name in self.substances]

    def densities(self, profiles: Sequence[PerPhoton], as_water: PerPhoton) -> list[PerPhoton]:
        """Of each substance. A bare attenuation of 1/mm is water of density `as_water`."""
        sums = (total(map(jnp.multiply, profiles, column)) for column in self.amounts.T)
        return [x if name else x * as_water for x, name in zip(sums, self.substances, strict=True)]

    def attenuations(self, energy_index: Int[Array, "..."]) -> list[PerPhoton]:
        """Of each substance at 1 g/cm³."""
        return [look_up(table.total, energy_index) for table in self.tables]

    def find_span(self, origin: Vector, direction: Vector) -> tuple[PerPhoton, PerPhoton]:
        """The distances at which a ray first enters matter and last leaves it, or zeros."""
        enters, leaves = (
            jnp.stack(jnp.broadcast_arrays(*ends))
            for ends in zip(*(shape.span(origin, direction) for shape in self.shapes), strict=True)
        )
        is_met = leaves > jnp.maximum(enters, 0)
        last = jnp.where(is_met, jnp.minimum(leaves, NEVER), 0).max(0)
        return jnp.clip(jnp.where(is_met, enters, NEVER).min(0), 0, last), last

    def compute_depth(
        self, lengths: Sequence[PerPhoton], as_water: PerPhoton, energy_index: Int[Array, "..."]
    ) -> PerPhoton:
        """The optical depth of a line with these `path_lengths`."""
        masses = self.densities(lengths, as_water)
        return jnp.maximum(total(map(jnp.multiply, masses, self.attenuations(energy_index))), 0)

    def stretch(self, origin: Vector, direction: Vector, travelled: PerPhoton) -> Stretch:
        """The next one after the distance `travelled`, skipping any vacuum."""
        spans = []
        for shape in self.shapes + self.markers:
            enters, leaves = shape.span(origin, direction)
            is_met = leaves > enters
            spans.append((jnp.where(is_met, enters, NEVER), jnp.where(is_met, leaves, -NEVER)))
        matter = spans[: len(self.shapes)]

        def just_past(distance: PerPhoton) -> PerPhoton:
            # A few roundings, so that a surface is not met twice.
            return distance * (1 + 1e-6) + 1e-6

        def least(distances: list[PerPhoton]) -> PerPhoton:
            return functools.reduce(jnp.minimum, distances, jnp.float32(NEVER))

        ahead = [jnp.where(b > just_past(travelled), a, NEVER) for a, b in matter]
        start = jnp.maximum(travelled, least(ahead))
        here = just_past(start)
        end = least([jnp.where(a > here, a, jnp.where(b > here, b, NEVER)) for a, b in spans])
        inside = [(a <= here) & (here < b) for a, b in spans]
        last = jnp.minimum(-least([-b for _, b in matter]), NEVER)
        return Stretch(start, end, inside, just_past(end) >= last)

    def profiles(self, stretch: Stretch, point: Vector) -> list[PerPhoton]:
        """Of the shapes and then the markers, at a point of `stretch`."""
        return [
            jnp.where(inside, np.float32(1) if shape.is_uniform else shape.profile(point), 0)
            for shape, inside in zip(self.shapes + self.markers, stretch.inside, strict=True)
        ]

    def greatest_attenuation(
        self, stretch: Stretch, attenuations: list[PerPhoton], as_water: PerPhoton
    ) -> PerPhoton:
        """Anywhere on `stretch`. Among uniform shapes it is the attenuation itself."""
        pairs = zip(attenuations, self.substances, strict=True)
        units = [x if name else x * as_water for x, name in pairs]
        terms = []
        for number, shape in enumerate(self.shapes):
            peak = total(map(jnp.multiply, units, self.amounts[number]))
            if not shape.is_uniform:
                peak = jnp.maximum(*(peak * extreme for extreme in self.extremes[number]))
                peak = jnp.minimum(peak, DEEPEST_DETAIL / shape.finest_detail())
            terms.append(jnp.where(stretch.inside[number], peak, 0))
        return total(terms)

    def path_lengths(
        self, origin: Vector, direction: Vector, distance: PerPhoton, jitter: PerPhoton
    ) -> list[PerPhoton]:
        """Each shape's profile, integrated over `distance`. `jitter` is uniform on [0, 1)."""
        lengths = []
        for shape in self.shapes:
            enters, leaves = (jnp.clip(t, 0, distance) for t in shape.span(origin, direction))
            length = jnp.maximum(leaves - enters, 0)
            if not shape.is_uniform:
                steps = np.arange(LINE_POINTS, dtype=np.float32).reshape(-1, *[1] * length.ndim)
                places = enters + (steps + jitter) * (length / LINE_POINTS)
                length *= _sample_profile(shape, along(origin, direction, places)).mean(0)
            lengths.append(length)
        return lengths
