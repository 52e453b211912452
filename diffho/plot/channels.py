"""What each energy channel counts."""

import numpy as np
from matplotlib.axes import Axes

from ..measurement import AbstractMeasurement, Polyenergetic
from ..study import Study
from .style import axes_or_new


def _labels(path: str, source: Polyenergetic) -> list[str]:
    thresholds = np.ravel(getattr(source.detector, "threshold", []))
    labels = [f"from {threshold:.3g} keV" for threshold in thresholds]
    return [path.rstrip(".")] if path else labels or ["detected"]


def channels(source: Study | AbstractMeasurement, *, ax: Axes | None = None) -> Axes:
    """The beam's spectrum in grey, and the counts that each of its energies gives each channel."""
    model, ax = source.measurement if isinstance(source, Study) else source, axes_or_new(ax)
    for path, beam in model.sources().items():
        if not isinstance(beam, Polyenergetic):
            raise ValueError(f"{type(beam).__name__} has no spectrum to plot. Use Polyenergetic.")
        energies, shares = beam.spectrum.bins()
        counts = np.reshape(shares * beam.detector.detected(energies), (-1, len(energies)))
        ax.fill_between(energies, shares, color="0.85")
        for label, curve in zip(_labels(path, beam), counts, strict=True):
            ax.plot(energies, curve, label=label)
    ax.set(xlabel="the photon's own energy (keV)", ylabel="counts per photon sent", ylim=0)
    ax.legend()
    return ax
