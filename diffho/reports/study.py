"""The sections about one study, or about the same study before and after a search."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

import diffho as dh

from .._core.fields import meaning
from .._core.parts import Part, describe
from ..measurement import Polyenergetic
from ..study import Study, evaluate
from ..study.readings import Readings, dose_figures
from .page import Block, Section, Table, or_reason, picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Designs = Mapping[str, Study]

LABELS = {
    "efficiency": "efficiency: the observer's SNR² over the ideal observer's in the data",
    "snr": "SNR of the observer in the image",
    "data_snr": "SNR in the data",
    "auc": "area under the ROC curve",
    "nominal_efficiency": "the Fourier observer's own estimate of its efficiency",
    "photons": "photons",
    "mas": "tube charge (mAs)",
    "air_kerma_mgy": "air kerma at the isocentre (mGy)",
    "energy_mj": "energy absorbed (mJ)",
    "ctdi_mgy": "CTDIvol, {phantom} phantom (mGy)",
    "glandular_dose_mgy": "mean glandular dose (mGy)",
    "pixel_noise_hu": "pixel noise (HU)",
}
LOWER_BOUNDS = ("efficiency", "snr", "auc")


def _column(study: Study, phantom: str) -> dict[str, str]:
    result = evaluate(study)
    values = result.figures() | Readings(study, phantom).values
    cells = {
        LABELS[name].format(
            phantom=phantom
        ): f"{'≥ ' * (name in LOWER_BOUNDS and not result.converged)}{float(x):.4g}"
        for name, x in values.items()
        if name in LABELS
    }
    unfinished = f"lower bounds: not converged in {result.iterations} iterations"
    return cells | {"status": "converged" if result.converged else unfinished}


def _describe_internal_noise(study: Study) -> list[str]:
    """A note for an observer whose own noise lowers the figures, whatever the image."""
    noises = {x: getattr(study.observer, x, None) for x in ("internal_noise", "channel_noise")}
    settings = [f"{name} = {describe(x)}" for name, x in noises.items() if x is not None and x > 0]
    if not settings:
        return []
    return [
        f"The efficiency, SNR and AUC include the observer's own noise ({', '.join(settings)}), "
        "which is not a loss in the image."
    ]


def figures(designs: Designs, phantom: str = "body") -> Section:
    columns = [_column(study, phantom) for study in designs.values()]
    rows = [[label, *(column.get(label, "") for column in columns)] for label in columns[-1]]
    notes = _describe_internal_noise([*designs.values()][-1])
    return Section("Figures", [Table(["figure", *designs], rows), *notes])


def images(designs: Designs) -> Section:
    blocks: list[Block] = ["These are the pixels that the observer sees."]
    for name, study in designs.items():
        rows = 2 * int(np.prod(study.image_shape[: -study.geometry.ndim]))
        draw = functools.partial(_on_axes, dh.plot.samples, study)
        caption = f"Sample images {name}".strip() + ", with the signal and without."
        blocks.append(picture(caption, draw, (6.0, 0.6 + rows)))
    return Section("Sample images", blocks)


def _on_axes(plot: Callable[..., object], study: Study, ax: "Axes") -> None:
    plot(study, ax=ax)


def frequencies(designs: Designs) -> Section:
    def curves(plot: Callable[..., object], ax: "Axes") -> None:
        for name, study in designs.items():
            plot(study, ax=ax, label=name)
        if len(designs) > 1:
            ax.legend()

    plots = {
        "Noise power in the ROI, with any clutter, averaged over directions.": dh.plot.noise_power,
        "How much of each frequency of a faint signal reaches the image.": dh.plot.transfer,
    }
    blocks = [picture(caption, functools.partial(curves, plot)) for caption, plot in plots.items()]
    return Section("Noise and resolution", blocks)


@or_reason
def _doses(study: Study, phantom: str) -> Block:
    rows = [
        [LABELS[name].format(phantom=phantom), f"{x:.4g}", "" if error is None else f"{error:.2g}"]
        for name, (x, error) in dose_figures(study, phantom).items()
    ]
    return Table(["figure", "value", "standard error"], rows)


def dose(study: Study, phantom: str) -> Section:
    if isinstance(table := _doses(study, phantom), str):
        return Section("Dose", [table])
    draw = functools.partial(_on_axes, dh.plot.dose, study)
    return Section("Dose", [table, picture("Dose to the body, by photon transport.", draw)])


def _settings(part: Part, path: str) -> Iterator[list[str]]:
    yield [path, type(part).__name__, ""]
    for field in dataclasses.fields(part):
        inner, value = f"{path}.{field.name}", getattr(part, field.name)
        if isinstance(value, Part):
            yield from _settings(value, inner)
        elif isinstance(value, tuple) and value and isinstance(value[0], Part):
            for index, item in enumerate(value):
                yield from _settings(item, f"{inner}[{index}]")
        elif value is not None and field.repr and field.name not in part.implied():
            remark = f"; {remarks[field.name]}" if field.name in (remarks := part.remarks()) else ""
            yield [inner, describe(value), meaning(field) + remark]


def scanner(study: Study) -> Section:
    geometry = study.geometry
    projection = "3d" if geometry.ndim == 3 and any(geometry.leaves_circle().values()) else None
    draw = functools.partial(_on_axes, dh.plot.geometry, study)
    blocks = [picture("The scanner, the body and the signal.", draw, (5.0, 4.2), projection)]
    if all(isinstance(beam, Polyenergetic) for beam in study.measurement.sources().values()):
        draw = functools.partial(_on_axes, dh.plot.channels, study)
        blocks.append(picture("The beam in grey, and what the detector makes of it.", draw))
    for name in ("geometry", "measurement", "task", "reconstruction", "roi", "observer"):
        rows = list(_settings(part := getattr(study, name), name))[1:]
        blocks.append(Table(["path", "value", "meaning"], rows, f"{name}: {type(part).__name__}"))
    return Section("Scanner and task", blocks)
