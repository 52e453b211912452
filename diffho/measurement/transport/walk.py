"""The photons' random walk, in float32, in a fixed number of lanes that each take one at a time.

A step ends at a collision or at a surface. In shapes that are not uniform, collisions are drawn at
the greatest attenuation and some are then refused, which is Woodcock's method. No photon is
absorbed: it loses weight, and light ones play Russian roulette.
"""

import abc
from typing import Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from ..._core.arrays import Real, Scalar, T, safe_divide, take
from ...geometry.upright import Vector
from ...phantoms.lines import along, total
from . import cross_sections as tables
from . import randomness
from .medium import Medium, PerPhoton, look_up
from .source import Emitted, Source

Sums = TypeVar("Sums")

# The photons in flight at once, and those that are made at once.
SIZES = {"cpu": (512, 2**12), "accelerator": (2**17, 2**19)}
# The first round has about this many photons. Each later one doubles the total, up to the largest,
# past which sums in float32 would lose their smallest terms.
FIRST_ROUND, LARGEST_ROUND = 2**12, 2**19
MAX_PHOTON_COUNT = 2**27
# Roulette keeps each photon's weight at or above this.
LEAST_WEIGHT = 0.5
# Scoring behind an image costs far more than a step, and most steps there are in air or refused, so
# only one in this many is scored.
STEPS_PER_SCORE = 4
_TURNS = 2 * np.pi * (np.arange(256) + 0.5) / 256


class Photons(NamedTuple):
    """Each is `travelled` mm past its origin, and collides after a further optical `depth`.

    A negative `depth` forces a collision where it is, and its `worth` is then per unit attenuation.
    """

    emitted: Emitted
    sample: UInt32[Array, " photon"]
    stream: UInt32[Array, " photon"]
    weight: PerPhoton
    travelled: PerPhoton
    depth: PerPhoton
    as_water: PerPhoton


class Step(NamedTuple):
    """One stretch of each photon's path, as `length` mm of track at a random `point` of it.

    `length` is what the photon is expected to travel, times what it is worth.
    """

    photons: Photons
    point: Vector
    length: PerPhoton
    energy_index: Int[Array, " photon"]
    # Of each shape, and then of each substance.
    profiles: list[PerPhoton]
    densities: list[PerPhoton]
    # The factor that `densities` carry, which is below one in a voxel too opaque to be resolved.
    density_scale: Real
    markers: list[PerPhoton]
    # A spare random number, uniform on (0, 1).
    chance: PerPhoton
    escapes: Bool[Array, " photon"]


class AbstractTally(eqx.Module, Generic[Sums]):
    """What is added up along the photons' paths."""

    # Whether first collisions are uniform in depth, as suits a score behind the body.
    forces_first_collision: bool = eqx.field(static=True, default=False, kw_only=True)

    @abc.abstractmethod
    def zero(self) -> Sums: ...

    @abc.abstractmethod
    def added(self, sums: Sums, step: Step, medium: Medium) -> Sums: ...

    @abc.abstractmethod
    def error(self, sums: Sums) -> Scalar:
        """The relative standard error that the run must bring down, from the sums per photon."""


def _initialize_photons(
    source: Source,
    seed: UInt32[Array, "2"],
    number: UInt32[Array, " photon"],
    forced_medium: Medium | None = None,
) -> Photons:
    sample, repeat_index = divmod(number, source.repeats.per_sample)
    variant = jnp.where(source.repeats.is_correlated, np.uint32(0), repeat_index)
    u, flight, *others = randomness.evenly_spread(seed, sample, variant)
    emitted = source.emit([u, *others], repeat_index)
    water = look_up(tables.cross_sections("water").total, tables.energy_index(emitted.energy))
    stream = randomness.stream(seed, jnp.where(source.repeats.is_correlated, sample, number))
    one = jnp.ones_like(u)
    photons = Photons(emitted, sample, stream, one, 0 * one, -jnp.log(flight), 1 / water)
    return photons if forced_medium is None else _force_collision(photons, forced_medium, flight)


def _force_collision(photons: Photons, medium: Medium, fraction: PerPhoton) -> Photons:
    """Moved `fraction` of the way through the medium, and weighted by the chance to get there."""
    emitted, ((jitter,), stream) = photons.emitted, randomness.draw(photons.stream, 1)
    enters, leaves = medium.find_span(emitted.origin, emitted.direction)
    chord = jnp.maximum(leaves - enters, 0)
    distance = enters + fraction * chord
    lengths = medium.path_lengths(emitted.origin, emitted.direction, distance, jitter)
    depth = medium.compute_depth(lengths, photons.as_water, tables.energy_index(emitted.energy))
    emitted = emitted._replace(worth=emitted.worth * chord * jnp.exp(-depth))
    return photons._replace(
        emitted=emitted, stream=stream, travelled=distance, depth=-photons.weight
    )


def _turned(direction: Vector, bend: PerPhoton, chance: PerPhoton) -> Vector:
    """By the angle whose cosine is 1 − `bend`, towards a random side."""
    x, y, z = direction
    turn, sine = (chance * len(_TURNS)).astype(np.int32), jnp.sqrt(bend * (2 - bend))
    a, b = (sine * look_up(f(_TURNS).astype(np.float32), turn) for f in (np.cos, np.sin))
    # Sides are counted from the direction's azimuth, so that a rotated view has rotated histories.
    scale = jax.lax.rsqrt((x + 1e-15) ** 2 + y * y)
    cos, sin = (x + 1e-15) * scale, y * scale
    a, b = a * cos - b * sin, a * sin + b * cos
    # The mirror that takes the nearer pole to `direction` also turns a cone about that pole.
    pole = jnp.where(z < 0, np.float32(-1), 1)
    lean = (a * x + b * y) / (1 + abs(z))
    x, y, z = along((a, b, -pole * lean), direction, 1 - bend - lean)
    # One Newton step keeps the length at one.
    scale = 1.5 - 0.5 * (x * x + y * y + z * z)
    return x * scale, y * scale, z * scale


def _scattered(step: Step, medium: Medium, chances: list[PerPhoton]) -> tuple[Photons, PerPhoton]:
    """The photons after scattering at the step's point, and the attenuation that does it."""
    pick_kind, pick_angle, pick_side = chances
    photons, index = step.photons, step.energy_index
    running = [jnp.zeros_like(pick_kind)]
    for density, table in zip(step.densities, medium.tables, strict=True):
        for part in table.scattering:
            running.append(running[-1] + jnp.maximum(density, 0) * look_up(part, index))
    kind = total((x < pick_kind * running[-1]).astype(np.int32) for x in running[1:-1])
    bends = np.stack([table.bends for table in medium.tables])
    row = kind * bends.shape[2] + index // tables.ENERGIES_PER_BAND
    bend = look_up(bends, row * tables.QUANTILES + (pick_angle * tables.QUANTILES).astype(np.int32))
    old = photons.emitted
    emitted = old._replace(
        origin=step.point,
        direction=_turned(old.direction, bend, pick_side),
        energy=old.energy * jnp.where(kind % 2 == 1, tables.kept_share(old.energy, bend), 1),
    )
    pairs = zip(step.densities, medium.tables, strict=True)
    scattering = total(x * look_up(np.add(*table.scattering), index) for x, table in pairs)
    return photons._replace(emitted=emitted, travelled=0 * bend), scattering


def _stored(values: T, one: PerPhoton) -> T:
    """The same values. XLA repeats cheap work in each kernel that uses it, but never a division."""
    return jax.tree.map(lambda x: (x.astype(np.float32) / one).astype(x.dtype), values)


def _chosen(condition: Bool[Array, " photon"], yes: Photons, no: Photons) -> Photons:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), yes, no)


def _advanced(photons: Photons, medium: Medium, has_forced: bool) -> tuple[Photons, Step]:
    """After one step. A photon that has ended has no weight."""
    origin, direction, energy, worth, *_ = photons.emitted
    (place, spare, is_real, lives, flight, *chances), stream = randomness.draw(photons.stream, 8)
    stretch, index = (
        medium.stretch(origin, direction, photons.travelled),
        tables.energy_index(energy),
    )
    one = jnp.sign(photons.as_water)
    stretch = _stored(stretch, one)
    units = medium.attenuations(index)
    greatest = jnp.maximum(medium.greatest_attenuation(stretch, units, photons.as_water), 1e-20)
    whole = greatest * (stretch.end - stretch.start)
    collides, chance_to_collide = photons.depth < whole, -jnp.expm1(-whole)
    if has_forced:
        is_forced = photons.depth < 0
        # A forced collision in a gap between the shapes has nothing to collide with.
        is_in_matter = stretch.start == photons.travelled
        worth = jnp.where(is_forced, worth * greatest * is_in_matter, worth)
        chance_to_collide = jnp.where(is_forced, 1, chance_to_collide)
        emitted = photons.emitted._replace(worth=worth)
        photons = photons._replace(emitted=emitted, depth=jnp.maximum(photons.depth, 0))
    # A photon that gets through is tallied at the place where it might have collided.
    depth = jnp.where(collides, photons.depth, -jnp.log1p(-place * chance_to_collide))
    distance = stretch.start + depth / greatest
    point, collides = along(origin, direction, distance), _stored(collides, one)
    profiles = medium.profiles(stretch, point)
    profiles, markers = profiles[: len(medium.shapes)], profiles[len(medium.shapes) :]
    densities = medium.densities(profiles, photons.as_water)
    attenuation = total(map(jnp.multiply, densities, units))
    scale: Real = 1.0
    if is_varied := not all(shape.is_uniform for shape in medium.shapes):
        scale = greatest / jnp.maximum(attenuation, greatest)
        densities = [x * scale for x in densities]
        attenuation = jnp.minimum(attenuation, greatest)
    length = worth * photons.weight * chance_to_collide / greatest
    escapes = stretch.is_last & ~collides
    step = Step(photons, point, length, index, profiles, densities, scale, markers, spare, escapes)

    scattered, scattering = _scattered(step, medium, chances)
    weight = photons.weight * scattering / jnp.maximum(attenuation, 1e-20)
    survives = (weight > lives * LEAST_WEIGHT) & (worth > 0)
    weight = jnp.where(survives, jnp.clip(weight, LEAST_WEIGHT, 1), 0)
    collided = scattered._replace(weight=weight)
    if is_varied:
        weight = jnp.where(is_forced, 0, photons.weight) if has_forced else photons.weight
        refused = photons._replace(travelled=distance, weight=weight)
        collided = _chosen(is_real * greatest < attenuation, collided, refused)
    collided = collided._replace(stream=stream, depth=-jnp.log(flight))
    # Values that are not finite must end a photon too.
    weight = jnp.where(~stretch.is_last & (stretch.end > stretch.start), photons.weight, 0)
    passed = photons._replace(travelled=stretch.end, depth=photons.depth - whole, weight=weight)
    return _chosen(collides, collided, passed), step


def _select_step(steps: Step) -> Step:
    """One of each lane's stacked steps, drawn by its density, with a length that stands for all."""
    densities = jnp.where(steps.length > 0, jnp.maximum(total(steps.densities), 0), 0)
    cumulative = jnp.cumsum(densities, 0)
    # The low bits of the spare random number are independent of its use as a jitter.
    threshold = (steps.chance[0] * 2048) % 1 * cumulative[-1]
    index = (cumulative[:-1] <= threshold).sum(0, keepdims=True)
    step, density = jax.tree.map(lambda x: jnp.take_along_axis(x, index, 0)[0], (steps, densities))
    return step._replace(length=step.length * safe_divide(cumulative[-1], density))


def _round(
    source: Source,
    medium: Medium,
    tally: AbstractTally[Sums],
    seed: UInt32[Array, "2"],
    numbers: tuple[Array, Array],
) -> Sums:
    """The sums for the photons from the first of `numbers` up to the second."""
    first, stop = numbers
    lanes, batch = SIZES["cpu" if jax.default_backend() == "cpu" else "accelerator"]
    has_forced = tally.forces_first_collision
    is_uniform = all(shape.is_uniform for shape in medium.shapes)
    step_count = STEPS_PER_SCORE if has_forced and not is_uniform else 1

    def with_batch(state: tuple[Photons, Sums, Array]) -> tuple[Photons, Sums, Array]:
        """Free lanes take a batch's photons in turn. Those still in flight go on with the next."""
        photons, sums, start = state
        numbers = start + jnp.arange(batch, dtype=np.uint32)
        waiting = _initialize_photons(source, seed, numbers, medium if has_forced else None)
        size = jnp.minimum(stop - start, batch).astype(np.int32)

        def one_step(state: tuple[Photons, Sums, Array]) -> tuple[Photons, Sums, Array]:
            photons, sums, taken = state
            if step_count == 1:
                (photons, taken), step = advance_lanes((photons, taken), None)
            else:
                (photons, taken), steps = jax.lax.scan(
                    advance_lanes, (photons, taken), None, step_count
                )
                step = _select_step(steps)
            return photons, tally.added(sums, step, medium), taken

        def advance_lanes(
            state: tuple[Photons, Array], _: None
        ) -> tuple[tuple[Photons, Array], Step]:
            photons, taken = state
            is_free = ~(photons.weight > 0)
            turn = taken + jnp.cumsum(is_free, dtype=np.int32)
            new = jax.tree.map(lambda x: take(x, jnp.clip(turn - 1, 0, batch - 1)), waiting)
            photons = _chosen(is_free & (turn <= size), new, photons)
            photons, step = _advanced(photons, medium, has_forced)
            return (photons, turn[-1]), step

        def goes_on(state: tuple[Photons, Sums, Array]) -> Bool[Array, ""]:
            return (state[2] < size) | (start + batch >= stop) & (state[0].weight > 0).any()

        photons, sums, _ = jax.lax.while_loop(goes_on, one_step, (photons, sums, jnp.int32(0)))
        return photons, sums, start + batch

    idle = _initialize_photons(source, seed, jnp.full(lanes, first))
    state = idle._replace(weight=jnp.zeros(lanes, np.float32)), tally.zero(), first
    return jax.lax.while_loop(lambda state: state[2] < stop, with_batch, state)[1]


def transport_photons(
    source: Source,
    medium: Medium,
    tally: AbstractTally[Sums],
    seed: UInt32[Array, "2"],
    tolerance: Real,
    min_count: Real = 0,
) -> tuple[Sums, UInt32[Array, ""]]:
    """The tally's sums per photon, and the number of photons that it took to meet `tolerance`.

    A run ends early when it is clear that `MAX_PHOTON_COUNT` would not be enough.
    """
    # A round gives each group the same number of samples, and each sample all of its repeats.
    unit = jnp.uint32(randomness.GROUPS * source.repeats.per_sample)

    def divide(sums: Sums, count: Array) -> Sums:
        return jax.tree.map(lambda x: x / jnp.maximum(count, 1).astype(np.float32), sums)

    def should_continue(state: tuple[Sums, Array]) -> Bool[Array, ""]:
        sums, count = state
        excess = (tally.error(divide(sums, count)) / tolerance) ** 2
        can_converge = (count < MAX_PHOTON_COUNT // 64) | (excess * count < 2.0 * MAX_PHOTON_COUNT)
        is_imprecise = (excess > 1) & (count < MAX_PHOTON_COUNT) & can_converge
        return (count == 0) | (count < min_count) | is_imprecise

    def run_round(state: tuple[Sums, Array]) -> tuple[Sums, Array]:
        sums, count = state
        stop = count + (jnp.clip(count, FIRST_ROUND, LARGEST_ROUND) + unit - 1) // unit * unit
        more = _round(source, medium, tally, seed, (count, stop))
        return jax.tree.map(jnp.add, sums, more), stop

    sums, count = jax.lax.while_loop(should_continue, run_round, (tally.zero(), jnp.uint32(0)))
    return divide(sums, count), count
