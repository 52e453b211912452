"""Each ray's energy channels, fitted by the amounts of a few basis materials."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Real, Scalar, on_host, safe_divide, safe_sqrt
from .._core.batching import batch_size, map_views
from .._core.fields import component
from .._core.jax_internals import eval_context
from .._core.programs import compiled
from ..geometry import AbstractGeometry, Patch
from ..geometry.patches import PatchData
from ..phantoms import AbstractPhantom
from ..phantoms.lines import total
from ..phantoms.materials import absorption_edges, unit_attenuation
from .base import AbstractMeasurement, Classes, Spectra
from .layout import Layout
from .neighbours import Correlations
from .noise import RayNoise
from .outputs import AbstractOutput

Channels = Float[Array, "channel view row bin"]

# Gauss-Newton steps in the lightest material, which undo most beam hardening, and then in all.
FIRST_STEPS, FULL_STEPS = 2, 4
# Channels tell a basis apart if no material's effect on them lies within this angle, in radians, of
# what the others can do. It is judged behind this many mm of the lightest.
LEAST_ANGLE, JUDGED_BEHIND = 1e-3, 100.0
# No line is taken to be brightened by more than e to this power.
LOWEST_DEPTH = 5.0


def _orthogonalised(columns: Sequence[Channels]) -> tuple[list[Channels], list[PatchData]]:
    """The rows of each ray's pseudo-inverse, and the part of each column that is its own."""
    units: list[Channels] = []
    # Unit k is Σ recipes[k][m]·columns[m].
    recipes: list[list[Array]] = []
    angles = []
    for number, column in enumerate(columns):
        left, recipe = (
            column,
            [jnp.full((), m == number, column.dtype) for m in range(len(columns))],
        )
        for unit, known in zip(units, recipes, strict=True):
            overlap = (unit * left).sum(0)
            left = left - overlap * unit
            recipe = [a - overlap * b for a, b in zip(recipe, known, strict=True)]
        length = safe_sqrt(jnp.square(left).sum(0))
        inverse = safe_divide(jnp.ones_like(length), length)
        units.append(left * inverse)
        recipes.append([x * inverse for x in recipe])
        angles.append(length / jnp.sqrt(jnp.square(column).sum(0)))
    rows = [
        total(r[m] * u for r, u in zip(recipes, units, strict=True)) for m in range(len(columns))
    ]
    return rows, angles


class _Model:
    """Log data as a function of the amounts, in mm at 1 g/cm³, of the basis materials."""

    def __init__(
        self, measurement: AbstractMeasurement, basis: Sequence[str], patch: Patch
    ) -> None:
        edges = {edge for name in basis for edge in absorption_edges(name)}
        self.spectra: Spectra = measurement.blank_spectra(edges, patch)
        self.attenuations = [unit_attenuation(name, self.spectra.energies) for name in basis]
        self.lightest = int(np.argmin([unit_attenuation(name, np.array(30.0)) for name in basis]))

    def __call__(self, amounts: Sequence[PatchData]) -> tuple[Channels, list[Channels]]:
        """The data, and their slope in each amount."""
        depths = total(x[..., None] * y for x, y in zip(amounts, self.attenuations, strict=True))
        # A noisy ray's amounts can be negative, which the softest lines would otherwise magnify.
        least = jax.lax.stop_gradient(jnp.maximum(depths.min(-1), -LOWEST_DEPTH))
        passed = self.spectra.shares * jnp.exp(
            least[..., None] - jnp.maximum(depths, -LOWEST_DEPTH)
        )
        readings = jnp.maximum(passed.sum(-1), jnp.finfo(passed.dtype).tiny ** 0.5)
        return least - jnp.log(readings), [
            (passed * x).sum(-1) / readings for x in self.attenuations
        ]

    def precisions(self, data: Channels) -> Channels:
        """One over each channel's quantum noise, on any scale."""
        logs = jnp.log(self.spectra.photons) - data
        return jnp.exp((logs - logs.max(0)) / 2)


def _fitted(model: _Model, data: Channels) -> tuple[list[PatchData], list[Channels]]:
    """The amounts that fit each ray best, and their slopes in each channel's datum."""
    precisions, count = model.precisions(data), len(model.attenuations)

    def step(
        amounts: list[PatchData], free: Sequence[int]
    ) -> tuple[list[PatchData], list[Channels]]:
        reached, slopes = model(amounts)
        rows, _ = _orthogonalised([precisions * slopes[m] for m in free])
        rows, amounts = [row * precisions for row in rows], list(amounts)
        for m, row in zip(free, rows, strict=True):
            amounts[m] += (row * (data - reached)).sum(0)
        return amounts, rows

    def repeated(
        amounts: list[PatchData], free: Sequence[int], times: int
    ) -> tuple[list[PatchData], list[Channels]]:
        start = amounts, [jnp.zeros_like(data)] * len(free)
        return jax.lax.fori_loop(0, times, lambda _, state: step(state[0], free), start)

    amounts, _ = repeated([jnp.zeros_like(data[0])] * count, [model.lightest], FIRST_STEPS)
    return repeated(amounts, range(count), FULL_STEPS)


def decomposed(
    data: Channels, measurement: AbstractMeasurement, output: AbstractOutput, patch: Patch
) -> tuple[PatchData, Channels]:
    """The line integrals of `output`, and their slopes in each channel's datum."""

    def of_views(batch: tuple[Array, Patch]) -> tuple[PatchData, Channels]:
        model = _Model(measurement, output.basis, batch[1])
        amounts, slopes = _fitted(model, jnp.moveaxis(batch[0], 0, 1))
        weights = output.weights()
        return total(map(jnp.multiply, amounts, weights)), total(map(jnp.multiply, slopes, weights))

    each = math.prod(patch.shape) * measurement.work_per_ray()
    views_first = jnp.moveaxis(patch.filled(data), 1, 0)
    return map_views(of_views, (views_first, patch), batch_size(len(patch.views), each))


@compiled
def _least_angle(
    measurement: AbstractMeasurement, basis: tuple[str, ...], geometry: AbstractGeometry
) -> Scalar:
    views, zero = geometry.views()[jnp.zeros(1, int)], jnp.zeros(1, np.int32)
    model = _Model(measurement, basis, Patch(views, zero, zero + views.num_bins // 2, (1, 1)))
    amounts = JUDGED_BEHIND * np.eye(len(basis))[model.lightest, :, None, None, None]
    data, slopes = model(list(amounts.astype(model.spectra.energies.dtype)))
    return jnp.stack(_orthogonalised([model.precisions(data) * x for x in slopes])[1]).min()


def check_output(
    output: AbstractOutput, measurement: AbstractMeasurement, geometry: AbstractGeometry
) -> None:
    """Raise if this measurement's channels cannot give `output`."""
    name, basis, channels = type(output).__name__, output.basis, measurement.num_channels
    if len(basis) > channels or channels == 1:
        raise ValueError(
            f"{name} has {len(basis)} basis materials, and the measurement has {channels} energy "
            f"channel{'s' * (channels > 1)}. It needs at least two, and one for each material: "
            "give PhotonCounting more thresholds, or use DualEnergy."
        )
    if any(getattr(source, "water_correction", False) for source in measurement.sources().values()):
        raise ValueError(f"{name} undoes beam hardening itself, so set water_correction to False.")
    if (known := on_host((measurement.for_water(), geometry))) is None:
        return
    with eval_context():
        angle = float(_least_angle(known[0], basis, known[1]))
    if not angle > LEAST_ANGLE:
        raise ValueError(
            f"The energy channels cannot tell the basis {basis} apart: the materials attenuate "
            "too much alike, or the channels see too much the same spectrum."
        )


@final
class Decomposed(AbstractMeasurement):
    """Another measurement's channels, made into the line integrals of one output."""

    is_derived: ClassVar[bool] = True

    channels: AbstractMeasurement = component("what is measured", AbstractMeasurement)
    output: AbstractOutput = component("what is made of it", AbstractOutput)

    @staticmethod
    def of(channels: AbstractMeasurement, output: AbstractOutput) -> "Decomposed":
        if channels.extra_noise:
            raise ValueError("extra_noise cannot be combined with a reconstruction's output.")
        return Decomposed.unchecked(channels=channels, output=output, extra_noise=None)

    @property
    def shares_charge(self) -> bool:
        return self.channels.shares_charge

    def margin(self) -> int:
        return self.channels.margin()

    def focal_size(self) -> tuple[Real, ...]:
        return self.channels.focal_size()

    def moments(
        self, background: AbstractPhantom, geometry: AbstractGeometry, patch: Patch, subsamples: int
    ) -> tuple[PatchData, RayNoise]:
        data, noise = self.channels.moments(background, geometry, patch, subsamples)
        mean, slopes = decomposed(data, self.channels, self.output, patch)
        return mean, _summed(noise.weighted(slopes))

    def slopes(
        self, background: AbstractPhantom, geometry: AbstractGeometry, patch: Patch, added: Real
    ) -> Channels:
        """In each channel's datum, where that is the background's plus `added`."""
        data, _ = self.channels.moments(background, geometry, patch, 1)
        return decomposed(data + added, self.channels, self.output, patch)[1]

    def mixed(
        self, slopes: Channels, difference: Channels, noise: RayNoise
    ) -> tuple[PatchData, RayNoise]:
        return (slopes * difference).sum(0), _summed(noise.weighted(slopes))

    def contrast(
        self, classes: Classes, geometry: AbstractGeometry, patch: Patch, layout: Layout
    ) -> tuple[PatchData, RayNoise]:
        difference, noise = self.channels.contrast(classes, geometry, patch, layout)
        slopes = self.slopes(classes.background, geometry, patch, difference / 2)
        return self.mixed(slopes, difference, noise)

    def correlations(
        self, background: AbstractPhantom, geometry: AbstractGeometry, patch: Patch
    ) -> Correlations:
        data, noise = self.channels.moments(background, geometry, patch, 1)
        parts = decomposed(data, self.channels, self.output, patch)[1] * jnp.sqrt(noise.variance)
        shared = parts * parts[:, None] * self.channels.correlations(background, geometry, patch)
        return safe_divide(shared.sum((0, 1)), jnp.square(parts).sum(0))[None, None]


def _summed(noise: RayNoise) -> RayNoise:
    """That of the sum of independent channels."""
    if noise.spread is None or noise.scale is None:
        return RayNoise(noise.variance.sum(0))
    # The channels' correlated terms have to share one `spread`; `scale` restores the diagonal.
    spread = (noise.spread * jnp.square(noise.scale)).sum(0)
    summed = dataclasses.replace(noise, variance=noise.variance.sum(0), spread=spread)
    unscaled = dataclasses.replace(summed, scale=jnp.ones_like(spread)).shared_variance()
    return dataclasses.replace(
        summed, scale=safe_sqrt(safe_divide(noise.shared_variance().sum(0), unscaled))
    )
