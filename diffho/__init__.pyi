from .geometry import ROI as ROI
from .geometry import ConeBeam as ConeBeam
from .geometry import FanBeam as FanBeam
from .geometry import Grid as Grid
from .measurement import AffineNoise as AffineNoise
from .measurement import Projector as Projector
from .measurement import QuantumNoise as QuantumNoise
from .phantoms import BlurredBar as BlurredBar
from .phantoms import Cylinder as Cylinder
from .phantoms import Ellipse as Ellipse
from .phantoms import Ellipsoid as Ellipsoid
from .phantoms import Gaussian as Gaussian
from .phantoms import HalfEllipsoid as HalfEllipsoid
from .phantoms import Sum as Sum
from .phantoms import Voxels as Voxels

__version__: str
