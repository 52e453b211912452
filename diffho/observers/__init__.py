"""From a mean difference and a covariance to a template and an SNR. Nothing here knows CT."""

from .._core.fields import quantity
from .approximate import Fourier, NonPrewhitening
from .base import AbstractObserver
from .channelized import Channelized
from .channels import AbstractChannels, CustomChannels, DifferenceOfGaussians, Gabor, LaguerreGauss
from .eye import EyeFilter
from .hotelling import Hotelling
from .statistics import ImageStatistics, Observation

__all__ = [
    "AbstractChannels",
    "AbstractObserver",
    "Channelized",
    "CustomChannels",
    "DifferenceOfGaussians",
    "EyeFilter",
    "Fourier",
    "Gabor",
    "Hotelling",
    "ImageStatistics",
    "LaguerreGauss",
    "NonPrewhitening",
    "Observation",
    "quantity",
]
