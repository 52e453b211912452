"""A substance's interactions with photons, as tables that one lookup reads.

Totals are the Elam tables', as for attenuation. The angles follow Thomson's and Klein and
Nishina's laws, times xraylib's atomic form factors and incoherent scattering functions.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from ..._core.arrays import Real, namespace
from ...phantoms.materials import (
    ELECTRON_ENERGY,
    HIGHEST_ENERGY,
    LOWEST_ENERGY,
    log_attenuation,
    mass_fractions,
)

# Planck's constant times the speed of light, in keV·Å.
HC = 12.39842
# Tables are even in the square root of their argument, which is cheaper than its logarithm.
ENERGIES, MOMENTA, QUANTILES = 8192, 2048, 256
# So many neighbouring energies share one distribution of angles.
ENERGIES_PER_BAND = 32
ENERGY_STEP = HIGHEST_ENERGY**0.5 / ENERGIES
MOMENTUM_STEP = (HIGHEST_ENERGY / HC) ** 0.5 / MOMENTA

ByEnergy = Float[np.ndarray, " energy"]


class CrossSections(NamedTuple):
    """In 1/mm at 1 g/cm³. Each pair is for coherent and then incoherent scattering."""

    total: ByEnergy
    # The part of `total` whose energy is given to electrons.
    transfer: ByEnergy
    scattering: tuple[ByEnergy, ByEnergy]
    # Times `angular_laws` and `form_factors`, the cross-section per steradian.
    scales: tuple[ByEnergy, ByEnergy]
    form_factors: tuple[Float[np.ndarray, " momentum"], Float[np.ndarray, " momentum"]]
    # 1 − cos θ at evenly spaced quantiles.
    bends: Float[np.ndarray, "2 band quantile"]


def _index(root: Real, step: float, size: int) -> Int[Array, "..."]:
    return namespace(root).clip(root * (1 / step), 0, size - 1).astype(np.int32)


def energy_index(energy: Real) -> Int[Array, "..."]:
    return _index(namespace(energy).sqrt(energy), ENERGY_STEP, ENERGIES)


def momentum_index(energy: Real, bend: Real) -> Int[Array, "..."]:
    """For the momentum transfer sin(θ/2)/wavelength, with `bend` = 1 − cos θ."""
    sqrt = namespace(energy, bend).sqrt
    return _index(sqrt(sqrt(bend / 2) * energy * (1 / HC)), MOMENTUM_STEP, MOMENTA)


def tabulated_energies() -> ByEnergy:
    return np.maximum(((np.arange(ENERGIES) + 0.5) * ENERGY_STEP) ** 2, LOWEST_ENERGY)


def kept_share(energy: Real, bend: Real) -> Real:
    """The share of its energy that a photon keeps in Compton scattering."""
    return 1 / (1 + energy * (1 / ELECTRON_ENERGY) * bend)


def angular_laws(energy: Real, bend: Real) -> tuple[Real, Real]:
    """Thomson's and Klein and Nishina's, for a free electron and up to a factor."""
    kept, sine_squared = kept_share(energy, bend), bend * (2 - bend)
    return 2 - sine_squared, kept * (kept * (kept - sine_squared) + 1)


@functools.cache
def _atomic_factors(element: str) -> Float[np.ndarray, "2 momentum"]:
    """F² and S, per unit mass."""
    import xraylib

    number = xraylib.SymbolToAtomicNumber(element)
    # xraylib's tables of S start here, in 1/Å.
    momenta = np.maximum(((np.arange(MOMENTA) + 0.5) * MOMENTUM_STEP) ** 2, 1.001e-3)
    pairs = [(xraylib.FF_Rayl(number, q) ** 2, xraylib.SF_Compt(number, q)) for q in momenta]
    return np.maximum(pairs, 0).T / xraylib.AtomicWeight(number)


@functools.cache
def cross_sections(name: str) -> CrossSections:
    factors = sum(x * _atomic_factors(element) for element, x in mass_fractions(name).items())
    energies = tabulated_energies()
    bands = energies[ENERGIES_PER_BAND // 2 :: ENERGIES_PER_BAND, None]
    # Crowded at small angles, where nearly all coherent scattering lies.
    edges = 2 * np.linspace(0, 1, 1025) ** 4
    bend = (edges[1:] + edges[:-1]) / 2
    chances = np.stack(angular_laws(bands + 0 * bend, bend + 0 * bands))
    chances *= np.asarray(factors)[:, momentum_index(bands, bend)] * 2 * np.pi * np.diff(edges)
    running = np.pad(chances.cumsum(-1), ((0, 0), (0, 0), (1, 0)))
    quantiles = (np.arange(QUANTILES) + 0.5) / QUANTILES
    bends = [[np.interp(quantiles * row[-1], row, edges) for row in kind] for kind in running]

    def between_bands(values: np.ndarray) -> ByEnergy:
        return np.exp(np.interp(np.log(energies), np.log(bands[:, 0]), np.log(values)))

    photoelectric, coherent, incoherent = (
        np.exp(np.interp(np.log(energies), *log_attenuation(name, kind)))
        for kind in ("photo", "coh", "incoh")
    )
    norms = running[..., -1]
    given = between_bands((chances[1] * (1 - kept_share(bands, bend))).sum(1) / norms[1])

    def pair(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return first.astype(np.float32), second.astype(np.float32)

    total, transfer = pair(
        photoelectric + coherent + incoherent, photoelectric + incoherent * given
    )
    return CrossSections(
        total,
        transfer,
        pair(coherent, incoherent),
        pair(coherent / between_bands(norms[0]), incoherent / between_bands(norms[1])),
        pair(*np.asarray(factors)),
        np.array(bends, np.float32),
    )
