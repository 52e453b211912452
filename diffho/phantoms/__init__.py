"""Objects and their exact line integrals."""

from .base import AbstractPhantom, AbstractShape, Sum
from .gaussians import BlurredBar, Gaussian
from .materials import Material
from .solids import Cylinder, Ellipse, Ellipsoid, HalfEllipsoid
from .tissues import TissueVoxels, WaterEquivalentVoxels
from .voxels import Voxels

__all__ = [
    "AbstractPhantom",
    "AbstractShape",
    "BlurredBar",
    "Cylinder",
    "Ellipse",
    "Ellipsoid",
    "Gaussian",
    "HalfEllipsoid",
    "Material",
    "Sum",
    "TissueVoxels",
    "Voxels",
    "WaterEquivalentVoxels",
]
