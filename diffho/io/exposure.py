"""The DICOM attributes that set a scan's dose level, and whether two scans share that level."""

from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .dicom_header import FrameHeader

# Keyed by the names in `_QUANTITIES`. It holds only the quantities that the files state.
Exposure = Mapping[str, float]

# Modulation changes a repeat's mean exposure by less than this factor, and dose levels by more.
_MAX_REPEAT_RATIO = 1.2


class _Quantity(NamedTuple):
    unit: str
    # Each attribute that can hold the quantity, most precise first, with its factor to `unit`.
    factors: Mapping[str, float]
    # Scanners truncate a computed value to an integer, so equal scans can differ by this much.
    resolution: float = 0.0


_QUANTITIES = {
    "XRayTubeCurrent": _Quantity(
        "mA", {"XRayTubeCurrentInmA": 1, "XRayTubeCurrentInuA": 1e-3, "XRayTubeCurrent": 1}
    ),
    "Exposure": _Quantity("mAs", {"ExposureInmAs": 1, "ExposureInuAs": 1e-3, "Exposure": 1}, 1),
    "CTDIvol": _Quantity("mGy", {"CTDIvol": 1}),
    "ExposureTime": _Quantity(
        "ms", {"ExposureTimeInms": 1, "ExposureTimeInuS": 1e-3, "ExposureTime": 1}
    ),
    "RevolutionTime": _Quantity("s", {"RevolutionTime": 1}),
    "SpiralPitchFactor": _Quantity("", {"SpiralPitchFactor": 1}),
}


def read_exposure(header: "FrameHeader") -> Exposure:
    exposure = {}
    for name, quantity in _QUANTITIES.items():
        for keyword, factor in quantity.factors.items():
            # Anonymisers blank these attributes with zeros or text.
            value, *_ = header.get_values(keyword) or (0,)
            if isinstance(value, int | float) and value > 0:
                exposure[name] = factor * value
                break
    return exposure


def compute_mean_exposure(exposures: Iterable[Exposure]) -> Exposure:
    """The mean over a scan's frames, which averages out tube current modulation."""
    samples: dict[str, list[float]] = {}
    for exposure in exposures:
        for name, value in exposure.items():
            samples.setdefault(name, []).append(value)
    return {name: fmean(values) for name, values in samples.items()}


def find_dose_mismatch(scans: Mapping[str, Exposure]) -> str | None:
    """A description of two of the named scans that differ in dose level, if any do."""
    for name, quantity in _QUANTITIES.items():
        stated = sorted((each[name], scan) for scan, each in scans.items() if name in each)
        if not stated:
            continue
        (low, low_scan), (high, high_scan) = stated[0], stated[-1]
        is_rounding = low >= 1 and high - low <= quantity.resolution
        if high > _MAX_REPEAT_RATIO * low and not is_rounding:
            return (
                f"{name}: {high_scan} has {_format_quantity(name, high)} and {low_scan} has "
                f"{_format_quantity(name, low)}"
            )
    return None


def format_exposure(exposure: Exposure) -> list[str]:
    return [_format_quantity(name, value) for name, value in exposure.items()]


def _format_quantity(name: str, value: float) -> str:
    unit = _QUANTITIES[name].unit
    return f"{value:.4g} {unit}" if unit else f"{name} {value:.4g}"
