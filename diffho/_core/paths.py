"""Dotted paths such as `task.position[0]`, and reading and writing trees by them."""

import copy
import dataclasses
import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .arrays import T, is_traced, to_device
from .fields import Quantity, Rule

Step = str | int
Change = tuple[list[Step], object]

_PATH = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*|\[-?\d+\])*")
_STEP = re.compile(r"([A-Za-z_]\w*)|\[(-?\d+)\]")


def _children(node: object) -> dict[Step, Any]:
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    return dict(node) if isinstance(node, dict) else {}


def walk(node: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every path under `node` with its value, parents first; arrays are not entered."""
    for step, child in _children(node).items():
        path = f"{prefix}[{step}]" if isinstance(step, int) else f"{prefix}.{step}".lstrip(".")
        yield path, child
        yield from walk(child, path)


def _unknown(root: object, path: str) -> ValueError:
    known = [name for name, _ in walk(root)]
    last = str(path).rsplit(".", 1)[-1]
    same_ending = [name for name in known if name.endswith(f".{last}") and name != path]
    nearest = difflib.get_close_matches(str(path), same_ending or known, n=1, cutoff=0)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ValueError(f"Unknown path {path!r}.{hint}")


def _follow(root: object, path: str) -> tuple[list[Step], list[Any]]:
    """The steps of `path` and the nodes along it, from `root` to the value."""
    if not isinstance(path, str) or not _PATH.fullmatch(path):
        raise _unknown(root, path)
    steps: list[Step] = []
    nodes: list[Any] = [root]
    for name, digits in _STEP.findall(path):
        node = nodes[-1]
        if name:
            if name not in _children(node):
                raise _unknown(root, path)
            steps.append(name)
            nodes.append(_children(node)[name])
            continue
        size = (
            len(node) if isinstance(node, tuple | list) or (eqx.is_array(node) and node.ndim) else 0
        )
        if not -size <= int(digits) < size:
            raise ValueError(f"Index {digits} in path {path!r} is out of range for {size} items.")
        steps.append(int(digits) % size)
        nodes.append(node[steps[-1]])
    return steps, nodes


def get(root: object, path: str) -> Any:
    return _follow(root, path)[1][-1]


def rule_at(root: object, path: str) -> Rule | None:
    """The declaration of the last field that `path` passes through, if it has one."""
    steps, nodes = _follow(root, path)
    owner, name = [pair for pair in zip(nodes, steps, strict=False) if isinstance(pair[1], str)][-1]
    if not dataclasses.is_dataclass(owner):
        return None
    return owner.__dataclass_fields__[str(name)].metadata.get("rule")


def is_continuous(root: object, path: str) -> bool:
    """Whether `path` names an array leaf, or an optional one that is not set."""
    return isinstance(rule_at(root, path), Quantity) or isinstance(get(root, path), jax.Array)


def unit_at(root: object, path: str) -> str:
    return getattr(rule_at(root, path), "unit", "")


def refuse_hidden(earlier: Iterable[str], later: Iterable[str]) -> None:
    """Raise if setting the `later` paths would undo one of the `earlier`."""
    for path, outer in itertools.product(earlier, later):
        if f"{path}.".startswith((f"{outer}.", f"{outer}[")):
            raise ValueError(
                f"{path} would have no effect, since the values of {outer} replace it."
            )


def replace(root: T, changes: Mapping[str, object], *, validate: bool = True) -> T:
    """A copy of `root` with `changes` made together, so only their joint result must be valid."""
    located = []
    parts: dict[str, object] = {}
    # A path may lead into a part that the same call puts in place.
    for path in sorted(changes, key=lambda path: len(str(path))):
        outer = {name: parts[name] for name in parts if path.startswith((f"{name}.", f"{name}["))}
        base = replace(root, outer, validate=False) if outer else root
        located.append((_follow(base, path)[0], changes[path]))
        parts[path] = changes[path]
    try:
        return _assign(root, located, validate)
    except ValueError as error:
        raise ValueError(f"Cannot set {', '.join(changes)}: {error}") from None


def _assign(node: Any, changes: list[Change], validate: bool) -> Any:
    below = defaultdict(list)
    for steps, value in changes:
        if steps:
            below[steps[0]].append((steps[1:], value))
        else:
            node = value
    if not below:
        return node
    if isinstance(node, jax.Array | np.ndarray):
        return _assign_items(node, below, validate)
    children = _children(node)
    new = {step: _assign(children[step], inner, validate) for step, inner in below.items()}
    if isinstance(node, tuple | list):
        return type(node)((children | new).values())
    if isinstance(node, dict):
        return children | new
    if validate and hasattr(node, "rebuilt"):
        return node.rebuilt(new)
    node = copy.copy(node)
    for name, value in new.items():
        # A user's own module has no converters, and a Python float there would get no gradient.
        if isinstance(children[name], jax.Array) and validate:
            value = to_device(value, children[name].dtype)
        object.__setattr__(node, str(name), value)
    return node


def _assign_items(
    array: Any, below: Mapping[Step, list[Change]], validate: bool
) -> jax.Array | np.ndarray:
    traced = is_traced((array, list(below.values())))
    array = jnp.asarray(array) if traced else np.array(array)
    for index, inner in below.items():
        item = _assign(array[index], inner, validate)
        if np.shape(item) not in ((), array.shape[1:]):
            raise ValueError(f"item {index} has shape {array.shape[1:]}; got {np.shape(item)}.")
        if traced:
            array = array.at[index].set(jnp.asarray(item, array.dtype))
        else:
            array[index] = item
    return array
