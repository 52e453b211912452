"""What each shape of a phantom adds to the shapes that it lies in, substance by substance."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from .._core import paths
from .._core.arrays import HIGHEST, Scalar, on_host, safe_divide
from .._core.fields import POINT, Quantity
from .._core.jax_internals import eval_context
from .._core.parts import Requirement
from .._core.programs import compiled
from ..geometry import Rays
from ..geometry.patches import PatchData
from ..phantoms import AbstractPhantom, AbstractShape, Sum
from ..phantoms.base import MaterialTerm
from ..phantoms.lines import total
from ..phantoms.materials import absorption_edges, as_energies, unit_attenuation
from .spectra import AbstractSpectrum

# The largest error in a shape's mean contrast that the rule of its centre may make, and where.
STRADDLE_TOLERANCE, STRADDLE_ENERGY = 0.05, 40.0
# A noisy image is uniform under a shape if the rms deviation of its octants' means is below this
# many HU, or below this fraction of the shape's contrast, which changes its SNR by 5%.
NOISE_ALLOWANCE, VARIATION_TOLERANCE = 40.0, 0.32

Shapes = Sequence[AbstractShape]
Amounts = Float[Array, "shape substance"]


def _decompose(shapes: Shapes) -> tuple[list[MaterialTerm], Int[np.ndarray, " term"]]:
    """The terms of all `shapes`, and the index of the shape that each belongs to."""
    groups = [shape.decompose() for shape in shapes]
    owners = np.repeat(np.arange(len(shapes)), [len(group) for group in groups])
    return [term for group in groups for term in group], owners


def _centers(shapes: Shapes) -> tuple[Array, ...]:
    return tuple(jnp.asarray([shape.core() for shape in shapes]).T)


def _profiles(shapes: Shapes, points: tuple[Array, ...]) -> Float[Array, "*point shape"]:
    size = jnp.broadcast_shapes(*(x.shape for x in points))
    return jnp.stack([jnp.broadcast_to(shape.profile(points), size) for shape in shapes], -1)


def _sample_displaced_profiles(hosts: Shapes, shapes: Shapes) -> Float[Array, "shape host"]:
    """The profile of each host at the centre of each shape.

    A noisy host is averaged over each shape that displaces it.
    """
    profiles = _profiles(hosts, _centers(shapes))
    noisy = np.flatnonzero([host.is_noisy for host in hosts])
    for index, shape in enumerate(shapes):
        if shape.displaces and noisy.size:
            means = _mean_profiles([hosts[column] for column in noisy.tolist()], shape)
            profiles = profiles.at[index, noisy].set(jnp.nan_to_num(means))
    return profiles


def _larger(shapes: Shapes) -> Array:
    """[i, j]: whether shape j has a larger section than shape i, or the same one and is taller."""
    area, height = jnp.asarray([(shape.section(), shape.reach()[1]) for shape in shapes]).T
    # The margin keeps twins equal while one of them is varied.
    wider = area > 1.001 * area[:, None]
    return wider | (~wider.T & (height > 1.001 * height[:, None]))


class Composition(NamedTuple):
    """Attenuation as Σ profile(shape) · amounts[shape, substance] · attenuation(substance).

    `shapes` has one item for each `MaterialTerm`, so a patient's image contributes several.
    """

    shapes: tuple[AbstractShape, ...]
    substances: tuple[str | None, ...]
    amounts: Amounts

    @staticmethod
    def of(phantom: AbstractPhantom, inside: "Composition | None" = None) -> "Composition":
        """`phantom` alone, or what it changes when it is put `inside` another."""
        terms, owners = _decompose(phantom.shapes())
        shapes = tuple(term.shape for term in terms)
        displaces = np.array([bool(shape.displaces) for shape in shapes])[:, None]
        around = inside if displaces.any() else None
        names = [name for term in terms for name in term.densities]
        substances = tuple(dict.fromkeys((*(around.substances if around else ()), *names)))
        densities = jnp.stack([density for term in terms for density in term.densities.values()])
        rows = np.repeat(np.arange(len(terms)), [len(term.densities) for term in terms])
        amounts = jnp.zeros((len(terms), len(substances)), densities.dtype)
        amounts = amounts.at[rows, np.array([*map(substances.index, names)])].set(densities)
        if around:
            profiles = displaces * _sample_displaced_profiles(around.shapes, shapes)
            under = jnp.matmul(profiles, around.amounts, precision=HIGHEST)
            amounts -= jnp.pad(under, ((0, 0), (0, len(substances) - under.shape[1])))
        if displaces.any() and len(shapes) > 1:
            larger = _larger(phantom.shapes())[np.ix_(owners, owners)]
            hosts = displaces * larger * _sample_displaced_profiles(shapes, shapes)
            # Each shape gives up what its hosts add: amounts = own − hosts·amounts.
            amounts = jnp.linalg.solve(jnp.eye(len(shapes), dtype=hosts.dtype) + hosts, amounts)
        return Composition(shapes, substances, amounts)

    def at(self, points: tuple[Array, ...]) -> Float[Array, "*point substance"]:
        return jnp.matmul(_profiles(self.shapes, points), self.amounts, precision=HIGHEST)

    def edges(self) -> set[float]:
        return {edge for name in self.substances if name for edge in absorption_edges(name)}

    def unit_attenuations(self, energies: Array) -> Float[Array, "substance energy"]:
        ones = jnp.ones_like(energies)
        return jnp.stack([unit_attenuation(s, energies) if s else ones for s in self.substances])

    def peaks(self, energies: Array) -> Float[Array, "shape energy"]:
        """The attenuation that each shape adds, in 1/mm."""
        return jnp.matmul(self.amounts, self.unit_attenuations(energies), precision=HIGHEST)

    def projector(self, energies: Array) -> Callable[[Rays], Array]:
        """A function from rays to their line integrals, as [view, row, bin, energy]."""
        few = len(self.shapes) <= len(self.substances)
        tables = self.peaks(energies) if few else self.unit_attenuations(energies)

        def line_integrals(rays: Rays) -> Array:
            lengths: list[PatchData] = [shape.path_lengths(rays) for shape in self.shapes]
            if not few:
                lengths = [total(map(jnp.multiply, lengths, column)) for column in self.amounts.T]
            return total(x[..., None] * table for x, table in zip(lengths, tables, strict=True))

        return line_integrals


def filled_with_water(phantom: AbstractPhantom) -> Sum:
    """Its outermost shapes, as water."""
    shapes = [shape.as_body() for shape in phantom.shapes()]
    hosted = (_larger(shapes) | np.tri(len(shapes), k=-1, dtype=bool) & ~_larger(shapes).T) * (
        _profiles(shapes, _centers(shapes))
    )
    emptied = dict.fromkeys(("attenuation", "material", "displaces"))
    parts = (
        paths.replace(shape, emptied | {"hounsfield": 1000 * share}, validate=False)
        for shape, share in zip(shapes, 1 - hosted.max(1), strict=True)
    )
    return Sum.unchecked(parts=tuple(parts))


def requires_energy(*phantoms: AbstractPhantom | None) -> bool:
    """Whether some shape has no attenuation until an energy is given."""
    return any(s.attenuation is None for p in phantoms if p is not None for s in p.shapes())


def _one_energy(energy: ArrayLike, dtype: np.dtype) -> Array:
    if np.ndim(energy):
        raise ValueError(f"The energy must be one number; got shape {np.shape(energy)}.")
    return as_energies(energy, dtype)


def at_energy(
    phantom: AbstractPhantom, energy: ArrayLike, *, inside: AbstractPhantom | None = None
) -> AbstractPhantom:
    """The same shapes, each with the plain `attenuation` that it adds at `energy`, in keV.

    Give a lesion's background as `inside`, so that the tissue it displaces is taken off.
    """
    if all(shape.is_energy_independent for shape in phantom.shapes()):
        return phantom
    check_nesting(*((phantom,) if inside is None else (inside, phantom)))
    peaks = _peaks(phantom, inside, _one_energy(energy, phantom.shapes()[0].center.dtype))
    pairs = zip(phantom.shapes(), peaks, strict=True)
    shapes = tuple(shape.replace_peaks(term_peaks) for shape, term_peaks in pairs)
    return shapes[0] if isinstance(phantom, AbstractShape) else Sum.unchecked(parts=shapes)


@compiled
def _peaks(
    phantom: AbstractPhantom, inside: AbstractPhantom | None, energy: Array
) -> list[list[Array]]:
    """The attenuation that each term of each shape adds."""
    composition = Composition.of(phantom, None if inside is None else Composition.of(inside))
    peaks, (_, owners) = composition.peaks(energy[None])[:, 0], _decompose(phantom.shapes())
    return [
        [peaks[term] for term in np.flatnonzero(owners == index)] for index in np.unique(owners)
    ]


def _mean_profiles(shapes: Shapes, within: AbstractShape) -> Float[Array, " shape"]:
    """Each of `shapes`' profiles, averaged over the substance of `within`; NaN if it has none."""
    offsets, weights = within.probes()
    profiles = _profiles(shapes, within.in_scanner(offsets))
    return (weights[:, None] * profiles).sum(0) / weights.sum()


def _compute_variation(shapes: Shapes, peaks: Array, within: AbstractShape) -> Scalar:
    """The rms deviation of Σ peak·profile between the octants of `within`.

    Averaging each octant suppresses noise, and keeps a boundary between tissues.
    """
    offsets, weights = within.probes()
    weights /= weights.sum()
    values = (_profiles(shapes, within.in_scanner(offsets)) * peaks).sum(1)
    octants = sum(2**axis * (x > (weights * x).sum()) for axis, x in enumerate(offsets))
    memberships = weights * (octants == np.arange(8)[:, None])
    sums = (memberships * (values - (weights * values).sum())).sum(1)
    return jnp.sqrt(safe_divide(sums**2, memberships.sum(1)).sum())


@compiled
def _straddles(background: AbstractPhantom, insert: AbstractPhantom | None) -> Array:
    """For each shape of `insert`, or else of `background`: is its centre a poor sample of it?"""
    outer = Composition.of(background)
    groups = [outer] if insert is None else [outer, Composition.of(insert, outer)]
    own, everything = groups[-1].shapes, [shape for group in groups for shape in group.shapes]
    energy = jnp.full(1, STRADDLE_ENERGY, outer.amounts.dtype)
    peaks = jnp.concatenate([group.peaks(energy)[:, 0] for group in groups])
    phantom_shapes = (background if insert is None else insert).shapes()
    _, owners = _decompose(phantom_shapes)
    first, larger = len(everything) - len(own), _larger(phantom_shapes)[np.ix_(owners, owners)]
    hosts = jnp.pad(larger, ((0, 0), (first, 0)), constant_values=True)
    peers = jnp.pad(~larger.T & ~np.eye(len(own), dtype=bool), ((0, 0), (first, 0)))
    sampled = hosts * _sample_displaced_profiles(everything, own)
    is_noisy = np.array([shape.is_noisy for shape in everything])
    noise_allowance = NOISE_ALLOWANCE / 1000 * unit_attenuation("water", energy)[0]
    faults = jnp.zeros(len(phantom_shapes), bool)
    for row in np.flatnonzero([bool(shape.displaces) for shape in own]):
        missed = (hosts | peers)[row] * _mean_profiles(everything, own[row]) - sampled[row]
        contrast = abs(peaks[first + row])
        allowed = STRADDLE_TOLERANCE * contrast + 1e-5 * abs(peaks).max()
        is_faulty = abs((missed * peaks).sum()) > allowed
        if is_noisy.any():
            variation = _compute_variation(everything, hosts[row] * is_noisy * peaks, own[row])
            is_faulty |= variation > jnp.maximum(noise_allowance, VARIATION_TOLERANCE * contrast)
        faults = faults.at[owners[row]].set(is_faulty)
    return faults


def nesting_requirements(
    background: AbstractPhantom, *inserts: AbstractPhantom | None
) -> Iterator[Requirement]:
    """That each material displaces tissue that is the same all through it."""
    cases = [(None, background)] if len(background.shapes()) > 1 else []
    for insert, phantom in (*cases, *((x, x) for x in inserts if x is not None)):
        shapes = phantom.shapes()
        if not any(shape.displaces for shape in shapes):
            continue
        if (known := on_host((background, insert))) is None:
            faults: Array | np.ndarray = _straddles(*jax.lax.stop_gradient((background, insert)))
        else:
            with eval_context():
                faults = np.asarray(_straddles(*known))
        for index in np.flatnonzero([bool(shape.displaces) for shape in shapes]):
            yield (
                ~faults[index],
                f"Shape {index} of the {'background' if insert is None else 'lesion'}, a "
                f"{type(shapes[index]).__name__}, straddles different tissues or overlaps a shape "
                "of its own size, so what its material displaces is not uniform. Move it wholly "
                "into one tissue, or give it displaces=False or a hounsfield value.",
            )


def check_nesting(background: AbstractPhantom, *inserts: AbstractPhantom | None) -> None:
    """Raise if concrete shapes break `nesting_requirements`."""
    if (known := on_host((background, inserts))) is not None:
        for holds, message in nesting_requirements(known[0], *known[1]):
            if not holds:
                raise ValueError(message)


def hounsfield_contrast(
    lesion: AbstractPhantom,
    background: AbstractPhantom,
    beam: ArrayLike | AbstractSpectrum,
    *,
    position: ArrayLike | Sequence[float] = (0.0, 0.0),
) -> Array:
    """1000·Δμ/μ_water at the centre of the lesion's first shape, with the lesion at `position`.

    `beam` is an energy in keV, or a spectrum over whose photons Δμ and μ_water are averaged.
    """
    dtype = lesion.shapes()[0].center.dtype
    placed = lesion.moved(Quantity("mm", "any", POINT).convert(position, "position"))
    check_nesting(background, placed)
    if not isinstance(beam, AbstractSpectrum):
        beam = _one_energy(beam, dtype)
    return _hounsfield_contrast(placed, background, beam)


@compiled
def _hounsfield_contrast(
    lesion: AbstractPhantom, background: AbstractPhantom, beam: Array | AbstractSpectrum
) -> Array:
    change = Composition.of(lesion, Composition.of(background))
    energies, shares = beam.bins() if isinstance(beam, AbstractSpectrum) else (beam[None], 1)
    added = change.at(_centers(lesion.shapes()[:1])).T * change.unit_attenuations(energies)
    return 1000 * (added * shares).sum() / (unit_attenuation("water", energies) * shares).sum()
