"""Scanners, their rays, and image grids."""

from .base import AbstractGeometry
from .footprints import Envelope, Footprint
from .gantry import ParallelBeam
from .grids import ROI, Grid
from .orbit import Orbit
from .patches import Patch
from .scanners import ConeBeam, FanBeam
from .upright import Rays
from .views import Views

__all__ = [
    "ROI",
    "AbstractGeometry",
    "ConeBeam",
    "Envelope",
    "FanBeam",
    "Footprint",
    "Grid",
    "Orbit",
    "ParallelBeam",
    "Patch",
    "Rays",
    "Views",
]
