"""The blocks that a report is made of, and their HTML."""

import base64
import functools
import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, ParamSpec

from .. import __version__

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Arguments = ParamSpec("Arguments")


class Table(NamedTuple):
    """One with a `summary` is folded away behind that."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    summary: str = ""


class Picture(NamedTuple):
    caption: str
    png: str


class Points(NamedTuple):
    items: Sequence[str]


Block = str | Table | Picture | Points


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]


def or_reason(make: Callable[Arguments, Block]) -> Callable[Arguments, Block]:
    """`make`, which says why in place of a block that this study cannot have."""

    @functools.wraps(make)
    def block(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Block:
        try:
            return make(*args, **kwargs)
        except ValueError as error:
            return f"Not shown: {error}"

    return block


@or_reason
def picture(
    caption: str,
    draw: Callable[["Axes"], object],
    size: tuple[float, float] = (5.0, 3.7),
    projection: str | None = None,
) -> Block:
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    draw(figure.add_subplot(projection=projection))
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=140, bbox_inches="tight")
    return Picture(caption, base64.b64encode(image.getvalue()).decode())


def page(title: str, kind: str, sections: Sequence[Section]) -> str:
    """The template escapes all text, so that names and paths cannot become markup."""
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    template = environment.get_template("page.html")
    return template.render(title=title, kind=kind, sections=sections, version=__version__)
