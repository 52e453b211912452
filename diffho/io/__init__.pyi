from .astra import from_astra as from_astra
from .images import Images as Images
from .images import read_images as read_images
from .rtk import read_rtk_geometry as read_rtk_geometry
from .spectra import read_spectrum as read_spectrum
from .storage import study_of as study_of
from .toml import to_toml as to_toml
from .voxels import read_voxels as read_voxels
