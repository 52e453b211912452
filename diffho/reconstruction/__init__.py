"""Linear maps from data to image."""

from .base import AbstractOperator, AbstractReconstruction
from .custom import LinearReconstruction
from .fbp import FBP, FDK, HuFDK
from .filters import (
    AbstractFilter,
    Butterworth,
    Cosine,
    GaussianFilter,
    Hamming,
    Hann,
    Ramp,
    SheppLogan,
)
from .helical import HelicalFBP
from .pwls import PWLS
from .splines import SplineFilter

__all__ = [
    "FBP",
    "FDK",
    "PWLS",
    "AbstractFilter",
    "AbstractOperator",
    "AbstractReconstruction",
    "Butterworth",
    "Cosine",
    "GaussianFilter",
    "Hamming",
    "Hann",
    "HelicalFBP",
    "HuFDK",
    "LinearReconstruction",
    "Ramp",
    "SheppLogan",
    "SplineFilter",
]
