"""Studies and their parts from plain data, which can name only diffho's own classes."""

import base64
import dataclasses
import functools
import inspect
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core import paths
from .._core.arrays import on_host
from .._core.fields import Component, suggestion
from .._core.memory import require_memory
from .._core.parts import Part
from .._core.plain import FORMAT, versioned
from ..measurement.layout import Layout, Windows
from ..reconstruction import LinearReconstruction
from ..study import Study
from .migrations import migrate_table, migrate_value


def _descendants(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from _descendants(child)


@functools.cache
def _kinds(bases: tuple[type, ...]) -> dict[str, type]:
    """The classes that a file may name in a field that takes `bases`."""
    return {
        kind.__name__: kind
        for base in bases
        for kind in _descendants(base)
        if kind.__module__.startswith("diffho.")
        and not (inspect.isabstract(kind) or kind.__name__.startswith("Abstract"))
        and not getattr(kind, "is_derived", False)
        and kind is not LinearReconstruction
    }


def _unpack(table: dict[str, Any], path: str) -> np.ndarray:
    try:
        size = 8 * math.prod(map(int, table["shape"]))
        require_memory(3 * size, path, "Its shape cannot be right.")
        data = zlib.decompressobj().decompress(base64.b64decode(table["packed"]), size + 1)
        return np.frombuffer(data, "<f8").reshape(table["shape"])
    except MemoryError:
        raise
    except (KeyError, TypeError, ValueError, zlib.error):
        raise ValueError(f"The packed array at {path} is damaged.") from None


def from_plain(value: Any, rule: Any, path: str, version: int = FORMAT) -> Any:
    """The value for a field with `rule`: tables become parts, and so does a class's name."""
    value = migrate_value(value, rule, path, version)
    if not isinstance(rule, Component):
        return _unpack(value, path) if isinstance(value, dict) and "packed" in value else value
    kinds = _kinds(rule.kinds)
    if isinstance(value, list) and rule.many:
        return tuple(
            from_plain(item, rule, f"{path}[{i}]", version) for i, item in enumerate(value)
        )
    # A material's own rule takes its name.
    if isinstance(value, str) and type(rule) is Component:
        value = {"type": value}
    if not isinstance(value, dict):
        return value
    given = dict(value)
    name = given.pop("type", next(iter(kinds)) if len(kinds) == 1 else None)
    if not isinstance(name, str) or name not in kinds:
        problem = "needs a type" if name is None else f"cannot have the type {name!r}"
        raise ValueError(f"{path} {problem}. {suggestion(str(name or ''), kinds)}")
    given = migrate_table(given, kinds[name], path, version)
    fields = {field.name: field for field in dataclasses.fields(kinds[name])}
    for key in given:
        inner = f"{path}.{key}".lstrip(".")
        if key not in fields:
            raise ValueError(f"Unknown key {inner!r}. {suggestion(key, [*fields, 'type'])}")
        given[key] = from_plain(given[key], fields[key].metadata.get("rule"), inner, version)
    for key, field in fields.items():
        if key not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"The key {f'{path}.{key}'.lstrip('.')!r} is missing.")
    try:
        return kinds[name](**given)
    except ValueError as error:
        raise ValueError(f"In {path}: {error}" if path else str(error)) from None


def study_from_plain(plain: dict[str, Any]) -> Study:
    given = dict(plain)
    version, dtype = given.pop("format", None), given.pop("dtype", None)
    if type(version) is not int or version < 1:
        raise ValueError(
            f"A study file starts with `format = {FORMAT}`, unquoted; `diffho init` writes one."
        )
    if version > FORMAT:
        raise ValueError(f"Its format is {version}, from a later diffho. Upgrade to read it.")
    if dtype not in (None, "float32"):
        raise ValueError(f"dtype must be 'float32' or left out; got {dtype!r}.")
    # The windows only spare a recompilation; a study sizes its own if they do not fit.
    sizes = given.pop("windows", None)
    if "layout" in given:
        raise ValueError("Unknown key 'layout'. A study works out its own.")
    if isinstance(sizes, list) and [type(size) for size in sizes] == [int] * len(Windows._fields):
        given["layout"] = Layout(Windows(*sizes))
    study = from_plain(given, Component((Study,), many=False), "", version)
    return study.astype(dtype) if dtype else study


def study_to_plain(study: Study) -> dict[str, Any]:
    """What `study_from_plain` needs to make the same study, and no more."""
    if on_host(study) is None:
        raise ValueError("A traced study cannot be saved. Save it outside jit and vmap.")
    for path, part in paths.walk(study):
        if dataclasses.is_dataclass(part) and type(part) not in _kinds((Part,)).values():
            raise ValueError(
                f"{path} is a {type(part).__name__}, which is code; a study file holds data only."
            )
    plain = versioned(study)
    geometry = study.geometry
    even = 2 * np.pi * np.arange(geometry.num_views) / geometry.num_views
    if "angles" in plain["geometry"] and np.array_equal(geometry.angles, even.astype(study.dtype)):
        del plain["geometry"]["angles"]
    if geometry.subsamples is None:
        del plain["geometry"]["automatic_subsamples"]
    if study.with_fresh_layout().layout.windows != study.layout.windows:
        plain["windows"] = list(study.layout.windows)
    return plain
