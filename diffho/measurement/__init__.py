"""From a phantom and rays to the data's mean and covariance."""

from .base import AbstractMeasurement, Classes
from .bowtie import Bowtie
from .clutter import PowerLaw
from .composition import at_energy, hounsfield_contrast
from .covariance import AbstractCovarianceTerm, DataCovariance
from .detectors import AbstractDetector, EnergyIntegrating, PhotonCounting
from .dual_energy import DualEnergy
from .layout import Layout
from .monoenergetic import AffineNoise, QuantumNoise
from .noise import Blur, RayNoise
from .outputs import MaterialImage, Monoenergetic
from .polyenergetic import Polyenergetic
from .projector import Projector
from .scan import Scan
from .scatter import AntiScatterGrid, Scatter
from .spectra import AbstractSpectrum, Layer, Spectrum
from .tubes import TubeSpectrum, breast_ct_spectrum

__all__ = [
    "AbstractCovarianceTerm",
    "AbstractDetector",
    "AbstractMeasurement",
    "AbstractSpectrum",
    "AffineNoise",
    "AntiScatterGrid",
    "Blur",
    "Bowtie",
    "Classes",
    "DataCovariance",
    "DualEnergy",
    "EnergyIntegrating",
    "Layer",
    "Layout",
    "MaterialImage",
    "Monoenergetic",
    "PhotonCounting",
    "Polyenergetic",
    "PowerLaw",
    "Projector",
    "QuantumNoise",
    "RayNoise",
    "Scan",
    "Scatter",
    "Spectrum",
    "TubeSpectrum",
    "at_energy",
    "breast_ct_spectrum",
    "hounsfield_contrast",
]
