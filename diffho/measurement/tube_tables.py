"""Tube spectra on a grid of voltages, divided by an envelope so that they interpolate smoothly.

tungsten.npz holds those of usual tubes. `python -m experiments.tabulate_tungsten` computes it with
SpekPy (Poludniowski, Omar, Bujila and Andreo, 2021, doi:10.1002/mp.14945; MIT licence).
"""

import functools
import math
from pathlib import Path

import numpy as np

from .._core.arrays import Real, namespace
from .spectra import PerEnergy

# Near its end, a thick target's spectrum falls as this power of kVp − E (fitted to SpekPy).
END_POWER = 0.87
LOWEST_KVP = 10

STORED_PATH = Path(__file__).with_name("tungsten.npz")
# The stored anode angles, in degrees, and the greatest voltage of each stored grid, in kV.
STORED_ANGLES, STORED_MAX_KVPS = (7, 8, 9, 10, 12, 14, 16), (50, 160)
# A table keeps this many decimals of its logarithms, and is stored as integers.
DECIMALS = 5


def build_grids(min_kvp: int, max_kvp: int) -> tuple[np.ndarray, np.ndarray]:
    """The tabulated voltages, and the edges of the energy bins, which end at one of them."""
    step, width = (2, 0.5) if max_kvp <= 50 else (5, 1.0) if max_kvp <= 160 else (10, 2.0)
    last = max(math.ceil(max_kvp / step), LOWEST_KVP // step + 3)
    voltages = step * np.arange(min(min_kvp // step, last - 3), last + 1.0)
    return voltages, np.arange(2, voltages[-1] + width / 2, width)


def compute_envelope(kvp: Real, edges: np.ndarray) -> PerEnergy:
    """(kvp − E)^END_POWER, integrated over each bin, up to a factor."""
    xp = namespace(kvp)
    above = xp.where(kvp > edges, xp.where(kvp > edges, kvp - edges, 1) ** (END_POWER + 1), 0)
    return above[:-1] - above[1:]


def format_key(anode: str, anode_angle: float, kvp: float, bin_width: float) -> str:
    return f"{anode}, {math.degrees(anode_angle):.9g} degrees, {kvp:g} kV, {bin_width:g} keV"


@functools.cache
def get_log_ratio(anode: str, anode_angle: float, kvp: float, bin_width: float) -> np.ndarray:
    """`compute_log_ratio`, from the stored tables if they have it."""
    stored = _load_stored_tables().get(format_key(anode, anode_angle, kvp, bin_width))
    if stored is None:
        return compute_log_ratio(anode, anode_angle, kvp, bin_width)
    return stored / 10**DECIMALS


@functools.cache
def _load_stored_tables() -> dict[str, np.ndarray]:
    with np.load(STORED_PATH) as file:
        return dict(zip(file["keys"], np.split(file["values"], file["ends"]), strict=False))


def compute_log_ratio(anode: str, anode_angle: float, kvp: float, bin_width: float) -> np.ndarray:
    """The logarithm of SpekPy's spectrum over the envelope, from 2 keV to `kvp`."""
    try:
        import spekpy
    except ImportError as error:
        raise ImportError(
            f"A TubeSpectrum with a {anode} anode at {math.degrees(anode_angle):.6g}° and "
            f'{kvp:g} kV needs SpekPy: run pip install ".[spectra]" in the diffho directory. '
            f"Without it, use tungsten up to {STORED_MAX_KVPS[-1]} kV at one of "
            f"{STORED_ANGLES} degrees."
        ) from error
    tube = spekpy.Spek(kvp=kvp, th=math.degrees(anode_angle), dk=0.5, targ=anode)
    energies, photons = tube.get_spectrum()
    edges = np.arange(2, kvp + bin_width / 2, bin_width)
    binned = np.histogram(energies, edges, weights=photons)[0]
    ratio = np.maximum(binned, 1e-3) / compute_envelope(np.float64(kvp), edges)
    return np.round(np.log(ratio), DECIMALS)
