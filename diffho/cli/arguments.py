"""From what is typed to studies, values and bounds."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    import xarray as xr

    from ..design import Optimum
    from ..study import Study


def _toml(text: str) -> Any:
    """A TOML value. Round brackets make lists too, and a number needs no digit before its point."""
    pieces = re.split(r"""("[^"]*"|'[^']*')""", text)
    for index in range(0, len(pieces), 2):
        bare = pieces[index].translate(str.maketrans("()", "[]"))
        pieces[index] = re.sub(r"(?<=\d)\.(?!\d)", ".0", re.sub(r"(?<![\w.])\.(?=\d)", "0.", bare))
    return tomllib.loads("value = " + "".join(pieces))["value"]


def parse_value(text: str) -> Any:
    text = text.strip()
    if text.lower() in ("true", "false", "none"):
        return {"true": True, "false": False}.get(text.lower())
    try:
        return _toml(text)
    except tomllib.TOMLDecodeError:
        if re.fullmatch(r"[A-Za-z][\w -]*", text):
            return text
        raise ValueError(
            f"Cannot read the value {text!r}. Write a number with a decimal point (0.75), a list "
            'in brackets ([20, 20]), a name (Ramp) or a table ({type="Hann", cutoff=0.8}).'
        ) from None


def _items(text: str) -> list[str]:
    """The text between the commas that lie outside brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return items


def parse_values(text: str) -> Any:
    """`a,b,c`, or `start:stop:count` for evenly spaced ones."""
    if ":" not in text:
        return [parse_value(item) for item in _items(text)]
    import numpy as np

    from ..design.axes import MAX_POINTS

    match [parse_value(item) for item in text.split(":")]:
        case [int() | float() as start, int() | float() as stop, int(count)] if (
            0 < count <= MAX_POINTS
        ):
            return np.linspace(start, stop, count)
    raise ValueError(
        f"Cannot read {text!r} as start:stop:count, with a count up to {MAX_POINTS:,}."
    )


def parse_bounds(text: str) -> tuple[Any, ...]:
    """`low:high`, of which either may be left out."""
    if text.count(":") != 1:
        raise ValueError(f"Cannot read {text!r} as bounds. Write low:high, such as 0.1:2.")
    return tuple(parse_value(end) if end.strip() else None for end in text.split(":"))


def assignments(texts: Iterable[str] | None) -> dict[str, str]:
    found = {}
    for text in texts or ():
        path, equals, value = (part.strip() for part in text.partition("="))
        if not (path and equals and value):
            raise ValueError(f"Cannot read {text!r}. Write path=value, such as roi.size=20.")
        if path in found:
            raise ValueError(f"{path} is given twice.")
        found[path] = value
    return found


def typed(study: "Study", path: str, value: object) -> object:
    """`value`, made into a part if `path` names one."""
    from .._core import paths
    from ..io.parts import from_plain

    return from_plain(value, paths.rule_at(study, path), path)


def axes_of(study: "Study", texts: Iterable[str] | None) -> "dict[str, list[object] | np.ndarray]":
    axes = {path: parse_values(text) for path, text in assignments(texts).items()}
    for path, values in axes.items():
        if isinstance(values, list):
            axes[path] = [typed(study, path, value) for value in values]
    return axes


def item_from(source: str) -> "Study | Optimum | xr.Dataset":
    """A preset, or what a file holds."""
    from .. import presets
    from .._core.fields import suggestion
    from ..io.storage import load

    name = source.replace("-", "_")
    if name in presets.__all__:
        return getattr(presets, name)()
    if Path(source).suffix or Path(source).exists():
        return load(source)
    raise ValueError(f"{source!r} is no preset and no file. {suggestion(name, presets.__all__)}")


def study_from(source: str, settings: Iterable[str] | None) -> "Study":
    """A preset or a file's study, with `path=value` settings applied together."""
    from .._core import paths
    from ..io.storage import study_of

    study = study_of(item_from(source))
    changes: dict[str, object] = {}
    for path, text in sorted(assignments(settings).items()):
        changes[path] = typed(
            paths.replace(study, changes, validate=False), path, parse_value(text)
        )
    return study.replace(changes) if changes else study
