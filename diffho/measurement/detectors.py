"""What a detector makes of each photon, and how it spreads the result."""

import abc
import math
from collections.abc import Iterator
from typing import ClassVar, Self, final

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfc
from jaxtyping import Array, Float

from .._core.arrays import Real, Scalar
from .._core.fields import SCALAR_OR_VECTOR, component, quantity
from .._core.parts import Part, Requirement
from .spectra import Layer, PerEnergy

SIGMA_PER_FWHM = 1 / math.sqrt(8 * math.log(2))
MOST_THRESHOLDS = 256
# In keV and mm. Larger values are in eV and µm; edge-on silicon is about 60 mm deep.
MAX_RESOLUTION, MAX_SENSOR_THICKNESS = 100.0, 100.0
# The ways in which a shared photon's energy is split.
SPLITS = 48

PerChannel = Float[Array, "*channel energy"]


class AbstractDetector(Part):
    """A bin reads the sum of `gain(E)` over the photons that it detects."""

    sensor: Layer | None = component(
        "the layer that stops photons; left out, it stops all", Layer, default=None, kw_only=True
    )

    @property
    def num_channels(self) -> int:
        return 1

    @property
    def shares_charge(self) -> bool:
        return False

    def detected(self, energies: PerEnergy) -> PerChannel:
        """How often a photon is detected, in its own bin or in another."""
        return self._stopped(energies)

    def spilled(self, energies: PerEnergy) -> PerChannel:
        """The part of `detected` that is in the four neighbouring bins, if it `shares_charge`."""
        raise NotImplementedError

    def pairs(self, energies: PerEnergy) -> Float[Array, "channel channel energy"]:
        """How often a photon is counted in one channel of its bin and in one of some neighbour."""
        raise NotImplementedError

    def _stopped(self, energies: PerEnergy) -> PerEnergy:
        if self.sensor is None:
            return jnp.ones_like(energies)
        return -jnp.expm1(-self.sensor.line_integrals(energies))

    @abc.abstractmethod
    def gain(self, energies: PerEnergy) -> PerEnergy: ...

    def readout_variance(self) -> Real:
        return 0.0

    def without_readout(self) -> Self:
        """Only what it does to each photon."""
        return self

    def requirements_for(self, energies: PerEnergy, photons: PerEnergy) -> Iterator[Requirement]:
        """That it detects some of this spectrum."""
        if self.sensor is not None:
            yield (
                self.sensor.thickness * self.sensor.material.density > 0,
                "The detector's sensor has no thickness or no density, so nothing is detected.",
            )
            yield (
                self.sensor.thickness <= MAX_SENSOR_THICKNESS,
                f"The detector's sensor.thickness must be at most {MAX_SENSOR_THICKNESS:g} mm. "
                "Divide µm by 1000.",
            )


@final
class EnergyIntegrating(AbstractDetector):
    """A detector that reads the energy of its photons, in keV."""

    electronic_noise: Scalar = quantity(
        "standard deviation of one reading in the dark", "keV", "non-negative", default=0.0
    )

    def gain(self, energies: PerEnergy) -> PerEnergy:
        return energies

    def readout_variance(self) -> Scalar:
        return self.electronic_noise**2

    def without_readout(self) -> Self:
        return self.unchecked(**vars(self) | {"electronic_noise": None})


@final
class PhotonCounting(AbstractDetector):
    """A detector that counts photons by their measured energy, in one channel above each threshold.

    With `charge_sharing`, that share of the photons give a part of their energy, evenly between
    none and half, to one of the four neighbouring bins. Each part is measured and counted alone.
    """

    threshold: Float[Array, "*#channel"] = quantity(
        "the lowest energy counted, or a rising list with one for each channel",
        "keV",
        "non-negative",
        shapes=SCALAR_OR_VECTOR,
        default=0.0,
    )
    resolution: Scalar = quantity(
        "FWHM of the Gaussian error in measured energy",
        "keV",
        "positive",
        maximum=MAX_RESOLUTION,
        default=5.0,
        kw_only=True,
    )
    charge_sharing: Scalar | None = quantity(
        "the share of the photons that are split between two bins",
        sign="non-negative",
        maximum=1.0,
        default=None,
        kw_only=True,
    )

    rising_fields: ClassVar[tuple[str, ...]] = ("threshold",)

    @property
    def num_channels(self) -> int:
        return self.threshold.size

    @property
    def shares_charge(self) -> bool:
        return self.charge_sharing is not None

    def completed(self) -> dict[str, object]:
        if self.num_channels > MOST_THRESHOLDS:
            raise ValueError(f"PhotonCounting takes at most {MOST_THRESHOLDS} thresholds.")
        return {}

    def requirements(self) -> Iterator[Requirement]:
        thresholds = self.threshold.reshape(-1)
        yield (
            (thresholds[1:] > thresholds[:-1]).all(),
            "PhotonCounting.threshold is out of order: each must be above the one before it.",
        )

    def _counted(self, energies: Array) -> Float[Array, "channel *energy"]:
        """The chance that each deposit is measured in each channel."""
        width = math.sqrt(2) * SIGMA_PER_FWHM * self.resolution
        above = erfc((self.threshold.reshape(-1, *[1] * energies.ndim) - energies) / width) / 2
        return above - jnp.concatenate([above[1:], jnp.zeros_like(above[:1])])

    def _parts(self, energies: PerEnergy) -> list[Float[Array, "channel split energy"]]:
        """`_counted` for what a shared photon leaves in its own bin, and for what it gives away."""
        given = (np.arange(SPLITS, dtype=energies.dtype)[:, None] + 0.5) / (2 * SPLITS)
        return [self._counted(share * energies) for share in (1 - given, given)]

    def _of_stopped(self, chances: Array, energies: PerEnergy) -> PerChannel:
        return self._stopped(energies) * (chances if self.num_channels > 1 else chances[0])

    def detected(self, energies: PerEnergy) -> PerChannel:
        chances = self._counted(energies)
        if self.charge_sharing is not None:
            chances += self.charge_sharing * (jnp.add(*self._parts(energies)).mean(1) - chances)
        return self._of_stopped(chances, energies)

    def spilled(self, energies: PerEnergy) -> PerChannel:
        assert self.charge_sharing is not None
        return self._of_stopped(self.charge_sharing * self._parts(energies)[1].mean(1), energies)

    def pairs(self, energies: PerEnergy) -> Float[Array, "channel channel energy"]:
        assert self.charge_sharing is not None
        kept, given = self._parts(energies)
        return (kept[:, None] * given).mean(2) * self._stopped(energies) * self.charge_sharing

    def gain(self, energies: PerEnergy) -> PerEnergy:
        return jnp.ones_like(energies)

    def requirements_for(self, energies: PerEnergy, photons: PerEnergy) -> Iterator[Requirement]:
        yield (
            self.threshold.max() < (energies * (photons > 0)).max(),
            "PhotonCounting.threshold is above the whole spectrum, so nothing is counted there. "
            "Each must be below the tube's voltage.",
        )
        yield from super().requirements_for(energies, photons)


def support_needed(fwhm: Real) -> Real:
    """Bins each side that hold all but 0.3% of a blur whose `fwhm` is in bins."""
    return 3 * SIGMA_PER_FWHM * fwhm + 1


def blur_taps(fwhm: Scalar, support: int) -> Float[Array, " tap"]:
    """The discrete Gaussian, whose transfer function is exp(σ²·(cos ω − 1)), or NaN if too wide.

    Unlike samples of a Gaussian, it keeps the variance σ² when σ is a fraction of a bin.
    """
    frequencies = np.pi * (np.arange(4 * support + 8) + 0.5) / (4 * support + 8)
    waves = np.cos(np.arange(-support, support + 1)[:, None] * frequencies).astype(fwhm.dtype)
    taps = (waves * jnp.exp((SIGMA_PER_FWHM * fwhm) ** 2 * (waves[support + 1] - 1))).sum(1)
    return taps / taps.sum() * jnp.where(support_needed(fwhm) <= support, 1, jnp.nan)
