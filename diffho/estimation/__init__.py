"""SNR, AUC and noise spectra from sample images of any source, with their uncertainty."""

from .clutter import fit_power_law
from .comparison import compare
from .gaussian import known_difference, unknown_means
from .images import crop
from .results import Comparison, Estimate
from .scores import from_scores, mann_whitney, roc_curve
from .spectrum import NoisePowerSpectrum, noise_power_spectrum
from .training import holdout, resubstitution

__all__ = [
    "Comparison",
    "Estimate",
    "NoisePowerSpectrum",
    "compare",
    "crop",
    "fit_power_law",
    "from_scores",
    "holdout",
    "known_difference",
    "mann_whitney",
    "noise_power_spectrum",
    "resubstitution",
    "roc_curve",
    "unknown_means",
]
