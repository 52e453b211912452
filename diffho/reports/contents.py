"""Which sections a report has."""

from pathlib import Path
from typing import TYPE_CHECKING

from jaxtyping import ArrayLike

from .._core.files import PathLike, replacing, writable
from ..design import Optimum
from ..io.storage import study_of
from ..study import Study
from . import optimum, study, sweep
from .omissions import omissions
from .page import Section, page

if TYPE_CHECKING:
    import xarray as xr


def report(
    item: "Study | Optimum | xr.Dataset",
    path: PathLike,
    *,
    title: str | None = None,
    positions: ArrayLike | None = None,
) -> None:
    """Write one self-contained web page about a study, a sweep or an optimum.

    It shows the figures and their status, the scanner, the dose, sample images, noise power and
    transfer curves, and what the model leaves out. A section that the study cannot have says why.

    Args:
        path: a name that ends in .html.
        title: the page's heading.
        positions: for an optimum, the signal positions in mm at which to measure its gain. By
            default they are twelve new ones within 10 mm of those that the search saw.
    """
    if (given := type(item).__name__) not in ("Study", "Optimum", "Dataset"):
        raise ValueError(f"report takes a Study, an Optimum or a sweep, then a path; got {given}.")
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"Cannot write {path}: its name must end in .html.")
    if positions is not None and not isinstance(item, Optimum):
        raise ValueError("positions is for the report of an optimum, whose gain is checked there.")
    writable(path)
    if isinstance(item, Study):
        kind, first = "study", [study.figures({"value": item})]
        sections = first + _about(item)
    elif isinstance(item, Optimum):
        kind, before = "optimum", optimum.before(item)
        sections = optimum.sections(item, before, positions) + _about(
            item.study, before, item.phantom
        )
    else:
        kind, sections = "sweep", [sweep.points(item)]
        try:
            sections += _about(study_of(item), phantom=sweep.get_ctdi_phantom(item))
        except ValueError as error:
            sections.append(Section("The study", [f"It cannot be shown. {error}"]))
    text = page(title or f"A diffho {kind}", kind, sections)
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")


def _about(shown: Study, before: Study | None = None, phantom: str = "body") -> list[Section]:
    designs = {"": shown} if before is None else {"before": before, "after": shown}
    return [
        study.images(designs),
        study.frequencies(designs),
        study.dose(shown, phantom),
        study.scanner(shown),
        Section("What the model leaves out", [omissions(shown)]),
    ]
