"""Studies from the literature, ready to evaluate or to change with `replace`."""

import math

import numpy as np

from .geometry import ROI, ConeBeam, FanBeam
from .measurement import (
    AntiScatterGrid,
    Bowtie,
    EnergyIntegrating,
    Layer,
    PhotonCounting,
    Polyenergetic,
    PowerLaw,
    QuantumNoise,
    Scatter,
    TubeSpectrum,
    breast_ct_spectrum,
)
from .phantoms import BlurredBar, Ellipse, Ellipsoid, Gaussian, HalfEllipsoid, Material, Voxels
from .phantoms.gaussians import WIDTH_PER_FWHM
from .reconstruction import FBP, FDK, Hann
from .study import Study, Task

__all__ = [
    "abdomen",
    "breast_cone_beam",
    "breast_mass",
    "breast_spectral",
    "microcalcification",
    "photon_counting",
    "rayleigh",
    "tomosynthesis_narrow",
    "tomosynthesis_wide",
]

_SCANNER = {
    "source_to_isocenter": 458.0,
    "source_to_detector": 878.0,
    "num_bins": 1024,
    "bin_size": 400 / 1024,
}
_BREAST, _CALCIUM = 0.024, 0.211
_PHOTONS_PER_MM_OF_SLICE = 4.17e10


def microcalcification() -> Study:
    """Detecting an 80 µm calcification in a 14 cm breast (Sanchez, Sidky and Pan, 2014)."""
    return Study(
        geometry=FanBeam(**_SCANNER, num_views=50, subsamples=16, automatic_subsamples=True),
        measurement=QuantumNoise(photons=_PHOTONS_PER_MM_OF_SLICE),
        task=Task(
            background=Ellipse(radii=(70.0, 70.0), attenuation=_BREAST),
            signal=Gaussian(fwhm=0.08, attenuation=_CALCIUM),
            position=(20.0, 20.0),
        ),
        reconstruction=FBP(filter=Hann(cutoff=1.0)),
        roi=ROI(size=14, pixel_size=0.324),
    )


def rayleigh() -> Study:
    """Telling two points 0.8 mm apart from a bar of the same integral, in the same scanner."""
    fwhm, length = 0.53, 1.4
    left, right = (Gaussian(fwhm=fwhm, attenuation=_CALCIUM, center=(x, 0.0)) for x in (-0.4, 0.4))
    half_length = length / (2 * fwhm * WIDTH_PER_FWHM)
    peak = _CALCIUM * math.sqrt(math.pi) * math.erf(half_length) / half_length
    bar = BlurredBar(length=length, fwhm=fwhm, attenuation=peak)
    return microcalcification().replace({"task.signal": left + right, "task.alternative": bar})


def breast_spectral() -> Study:
    """The calcification under the paper's 80 kVp beam: calcium in 50/50 breast."""
    beam = Polyenergetic(photons=_PHOTONS_PER_MM_OF_SLICE, spectrum=breast_ct_spectrum())
    materials = {"task.background.material": "breast", "task.signal.material": "calcium"}
    return microcalcification().replace({"measurement": beam} | materials)


def breast_cone_beam() -> Study:
    """The calcification in a pendant breast, in the whole scanner: 300 views of 1024 × 768.

    The chest wall lies at z = −50 mm. The fluence is that of the fan-beam presets.
    """
    rows, pitch = 768, _SCANNER["bin_size"]
    height = rows * pitch * _SCANNER["source_to_isocenter"] / _SCANNER["source_to_detector"]
    return Study(
        geometry=ConeBeam(
            **_SCANNER,
            num_views=300,
            num_rows=rows,
            row_size=pitch,
            subsamples=8,
            automatic_subsamples=True,
        ),
        measurement=QuantumNoise(photons=_PHOTONS_PER_MM_OF_SLICE * height),
        task=Task(
            background=HalfEllipsoid(
                radii=(70.0, 70.0, 110.0), center=(0, 0, -50), attenuation=_BREAST
            ),
            signal=Gaussian(fwhm=0.08, attenuation=_CALCIUM),
            position=(20.0, 20.0, 20.0),
        ),
        reconstruction=FDK(filter=Hann(cutoff=1.0)),
        roi=ROI(size=8, pixel_size=0.324),
    )


def abdomen() -> Study:
    """A 6 mm liver lesion of −10 HU in one 5 mm slice, at 120 kVp and about 10 mGy CTDIvol.

    The body is 320 × 230 mm, with a spine. The distances and bins are a clinical scanner's; its
    bowtie, grid and detector are typical ones.
    """
    near, far = 595.0, 1085.6
    beam = TubeSpectrum(
        kvp=120.0, filters=[Layer("aluminium", 7.0)], anode_angle=math.radians(7), min_kvp=70
    )
    profile = [32.0, 30.0, 25.0, 17.5, 10.5, 5.5, 2.3, 0.5]
    body = Ellipse(radii=(160.0, 115.0), material="water")
    liver = Ellipse(radii=(70.0, 60.0), center=(-65.0, 15.0), hounsfield=60.0)
    spine = Ellipse(radii=(18.0, 16.0), center=(0.0, -65.0), material=Material("bone", 1.2))
    return Study(
        geometry=FanBeam(
            near,
            far,
            num_views=576,
            num_bins=736,
            bin_size=1.2858,
            row_size=5.0 * far / near,
            offset=0.25,
            detector="arc",
        ),
        measurement=Polyenergetic(
            mas=150.0,
            spectrum=beam,
            bowtie=Bowtie([*profile, 0.0, *profile[::-1]], half_angle=0.35),
            detector=EnergyIntegrating(electronic_noise=200.0, sensor=Layer("cesium iodide", 2.0)),
            scatter=Scatter(grid=AntiScatterGrid(primary=0.8, scatter=0.1)),
            water_correction=True,
            blank_scan_noise=False,
        ),
        task=Task(
            background=body + liver + spine,
            signal=Ellipsoid(radii=(3.0, 3.0, 3.0), hounsfield=-10.0),
            position=(-60.0, 20.0),
        ),
        reconstruction=FBP(filter=Hann(cutoff=1.0)),
        roi=ROI(size=20, pixel_size=0.7),
    )


def breast_mass() -> Study:
    """A mass of FWHM 4 mm among the fat and glands of a pendant breast, at 45 keV.

    The beam is cut to a slab 18 mm thick round the mass, and the bins are 1.5 mm wide at the axis.
    The fluence is that of the other presets.
    """
    pitch = 1.5 * _SCANNER["source_to_detector"] / _SCANNER["source_to_isocenter"]
    detector = {"num_bins": 96, "bin_size": pitch, "num_rows": 12, "row_size": pitch}
    # At the axis this beam is 144 mm wide, and theirs 209 mm.
    photons = _PHOTONS_PER_MM_OF_SLICE * 18 * 144 / 209
    return Study(
        geometry=ConeBeam(**_SCANNER | detector, num_views=90, offset=0.25),
        measurement=QuantumNoise(photons=photons, energy=45.0),
        task=Task(
            background=HalfEllipsoid(
                radii=(70.0, 70.0, 110.0), center=(0, 0, -50), material="breast"
            ),
            signal=Gaussian(fwhm=4.0, material="muscle"),
            position=(20.0, 20.0, 0.0),
            clutter=PowerLaw(0.25, 3.0, 20.0, 2.0, materials=("adipose", "glandular")),
        ),
        reconstruction=FDK(filter=Hann(cutoff=1.0)),
        roi=ROI(size=8, pixel_size=1.5),
    )


def _tomosynthesis(
    views: int,
    arc: float,
    reach: float,
    pivot: float,
    gap: float,
    pitch: float,
    beam: Polyenergetic,
) -> Study:
    """`reach` is the source's height above the detector, and `pivot` and `gap` are heights too."""
    rows, middle = round(88 / pitch), gap - pivot + 25
    # A half disc of radius 72 mm, with the chest wall at z = 0, pressed to 50 mm.
    z, x = np.ogrid[2:72:4, -70:71:4]
    outline = np.clip((72 - np.hypot(x, z)) / 4 + 0.5, 0, 1)[:, None].repeat(25, 1)
    return Study(
        geometry=ConeBeam(
            reach - pivot,
            reach,
            angles=np.deg2rad(np.linspace(-arc / 2, arc / 2, views)),
            detector="stationary",
            num_bins=round(224 / pitch),
            bin_size=pitch,
            num_rows=rows,
            row_size=pitch,
            row_offset=rows / 2,
        ),
        measurement=beam,
        task=Task(
            background=Voxels(
                values=outline,
                pixel_size=(4.0, 2.0, 4.0),
                center=(0, middle, 36),
                material="breast",
            ),
            signal=Gaussian(fwhm=6.0, material="muscle"),
            position=(10.0, middle, 30.0),
            clutter=PowerLaw(0.25, 3.0, 20.0, 3.0, materials=("adipose", "glandular")),
        ),
        reconstruction=FDK(filter=Hann(cutoff=1.0)),
        roi=ROI(size=(12, 1, 12), pixel_size=1.5),
    )


def _mammography(mas: float, layer: Layer, binning: int) -> Polyenergetic:
    """A selenium panel with no grid. Each bin has the dark noise of `binning`² pixels."""
    return Polyenergetic(
        mas=mas,
        spectrum=TubeSpectrum(kvp=30.0, filters=[layer], min_kvp=24, max_kvp=40),
        detector=EnergyIntegrating(electronic_noise=50.0 * binning, sensor=Layer("Se", 0.2)),
        scatter=Scatter(),
        num_energies=6,
        blank_scan_noise=False,
    )


def tomosynthesis_narrow() -> Study:
    """A 6 mm mass in a cluttered breast 50 mm thick: 15 views over 15°, at about 1.5 mGy.

    The 0.14 mm pixels are binned 10 × 10, since clutter is solved over the whole detector. The
    observer reads one slice.
    """
    beam = _mammography(45.0, Layer("aluminium", 0.7), 10)
    return _tomosynthesis(15, 15.0, 700.0, 0.0, 25.0, 1.4, beam)


def tomosynthesis_wide() -> Study:
    """The same breast and dose, in 25 views over 50°. The 85 µm pixels are binned 16 × 16."""
    beam = _mammography(83.0, Layer("rhodium", 0.05), 16)
    return _tomosynthesis(25, 50.0, 650.0, 47.0, 17.0, 1.36, beam)


def photon_counting() -> Study:
    """0.4 mg/mL of iodine in a 6 mm liver lesion, in `abdomen` with a counter of four channels.

    The observer sees all four images. The scatter is stated, as for a 40 mm beam.
    """
    counter = PhotonCounting(
        threshold=(22.0, 48.0, 62.0, 78.0),
        resolution=8.0,
        charge_sharing=0.2,
        sensor=Layer("cadmium telluride", 1.6),
    )
    iodine = Ellipsoid(radii=(3.0, 3.0, 3.0), material=Material("iodine", 0.0004), displaces=False)
    return abdomen().replace(
        {
            "measurement.detector": counter,
            "measurement.scatter.ratio": 0.5,
            "measurement.water_correction": False,
            "task.signal": iodine,
        }
    )
