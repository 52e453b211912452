"""What the plots share."""

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="compressed")[1]


def add_colorbar(picture: ScalarMappable, ax: Axes, label: str) -> None:
    """An inset, which stays beside the axes and as tall as they are whatever their aspect."""
    ax.figure.colorbar(picture, cax=ax.inset_axes((1.04, 0, 0.05, 1)), label=label)


def literal(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def with_unit(name: object, unit: str | None) -> str:
    return literal(f"{name} ({unit})" if unit else name)
