"""What the model of one particular study leaves out."""

from collections.abc import Iterator

from ..measurement import AbstractMeasurement, PhotonCounting, Polyenergetic, TubeSpectrum
from ..observers import Hotelling
from ..study import Study
from .page import Points


def _of_task(study: Study) -> Iterator[str]:
    yield "The observer knows the signal's place, size and contrast. A reader has to search."
    if study.task.clutter is None:
        yield (
            "The background is known exactly, so anatomy and artefacts hide nothing, and more dose "
            "always pays. Add task.clutter to change that."
        )
    else:
        yield "The clutter is Gaussian, with no edges or strands such as real anatomy has."
    if isinstance(study.observer, Hotelling):
        yield (
            "The observer is the ideal one, which undoes any filter that can be undone. For what a "
            "person will see, use Channelized with internal noise."
        )
    yield "Nothing moves, and the noise is Gaussian. The reconstruction is linear."


def _of_beam(beam: AbstractMeasurement) -> Iterator[str]:
    if not isinstance(beam, Polyenergetic):
        yield "The beam has one energy, and there is no scatter, focal spot or detector blur."
        if beam.counts_photons and getattr(beam, "energy", None) is None:
            yield "The study gives no energy, so its dose is that of 60 keV photons."
        return
    if beam.mas is None:
        yield "Photons are counted behind the filters, so filtration costs no tube output."
    elif isinstance(beam.spectrum, TubeSpectrum) and beam.spectrum.calibration is None:
        yield (
            "The tube's output is a model's, which a real tube can miss by tens of percent. "
            "Calibrate it to a measured air kerma."
        )
    if beam.scatter is None:
        yield "No scatter reaches the detector."
    elif beam.scatter.ratio is not None:
        yield "The scatter is a stated ratio, which does not follow the body or the design."
    else:
        yield "Scatter adds noise, but no shading: its mean is taken as corrected."
    if beam.focal_spot is None:
        yield "The focal spot is a point, so magnification costs no sharpness."
    if beam.blur is None:
        yield "The detector has no blur beyond the width of its bins."
    if beam.detector.sensor is None:
        yield "The detector stops every photon."
    if isinstance(beam.detector, PhotonCounting):
        yield "The counter has no pile-up and no fluorescence peaks."
    yield "There is no heel effect and no lag, and the table and the bowtie do not scatter."


def omissions(study: Study) -> Points:
    found = list(_of_task(study))
    for beam in study.measurement.sources().values():
        found += _of_beam(beam)
    if study.geometry.ndim == 2:
        is_ideal = getattr(study.geometry, "row_size", None) is None
        found.append(
            "The scan is a single slice, so any scatter that is computed is that slice's own."
            + " It has no thickness, so its dose is that of a 1 mm beam." * is_ideal
        )
    return Points(list(dict.fromkeys(found)))
