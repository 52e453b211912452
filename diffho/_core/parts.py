"""The base of everything that a study is made of."""

import dataclasses
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from . import paths
from .arrays import cast, namespace, on_host, to_device
from .fields import Quantity, documented

Requirement = tuple[bool | np.bool_ | np.ndarray | Array, str]


class Jittable(eqx.Module):
    """A module that `jax.jit` can take as its function, and so as a key of its cache."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        # Comparing arrays inside a trace would give `jit`'s cache a traced answer.
        return self is other or super().__eq__(other)


class Part(Jittable):
    """An immutable pytree whose fields, declared with `fields`, are converted and checked."""

    # Lists that must rise, which a search keeps in order.
    rising_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        """Add the fields to the docstring, for `help` and the API reference."""
        super().__init_subclass__(**options)
        # The class is not yet a dataclass, so its own fields are still attributes.
        fields = {
            name: field
            for base in reversed(cls.__mro__)
            for name, field in vars(base).get("__dataclass_fields__", vars(base)).items()
            if isinstance(field, dataclasses.Field) and "about" in field.metadata
        }
        lines = [
            textwrap.fill(f"{name}: {documented(field)}", 96, subsequent_indent="    ")
            for name, field in sorted(fields.items(), key=lambda item: item[1].kw_only is True)
        ]
        if lines:
            listed = textwrap.indent("\n".join(lines), "    ")
            cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n\nArgs:\n{listed}".lstrip()

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, self.converted(field.name, vars(self)[field.name]))
        for name, value in self.completed().items():
            object.__setattr__(self, name, value)
        if (known := on_host(self)) is not None:
            for holds, message in known.requirements():
                if not holds:
                    raise ValueError(message)

    @classmethod
    def converted(cls, name: str, value: object) -> object:
        """`value` as the field `name` holds it, or an error if it cannot."""
        field = cls.__dataclass_fields__[name]
        rule = field.metadata.get("rule")
        is_empty = getattr(rule, "many", False) and isinstance(value, list | tuple) and not value
        if field.default is None and (value is None or is_empty):
            return None
        return value if rule is None else rule.convert(value, f"{cls.__name__}.{name}")

    @classmethod
    def unchecked(cls, **fields: object) -> Self:
        """Built from all its fields as they are, for values derived from checked ones."""
        part = object.__new__(cls)
        for name, value in fields.items():
            object.__setattr__(part, name, value)
        return part

    def completed(self) -> dict[str, object]:
        """Fields to fill in from the others. Raise here for faults in shapes and counts."""
        return {}

    def implied(self) -> tuple[str, ...]:
        """Fields that `completed` would fill in alike. Files omit them, so that edits take hold."""
        return ()

    def remarks(self) -> dict[str, str]:
        """What follows from a field's value, to be shown beside it."""
        return {}

    def requirements(self) -> Iterator[Requirement]:
        """Conditions between values, each with its message.

        They run on NumPy leaves to raise and on traced ones to flag, so write them with
        operators or `arrays.namespace`.
        """
        yield from ()

    def rebuilt(self, changes: dict[str, object]) -> Self:
        """A copy with new fields. Override it to drop what a change makes stale."""
        new = dataclasses.replace(self, **changes)
        for name in changes:
            old, value = getattr(self, name), getattr(new, name)
            if isinstance(old, jax.Array) and isinstance(value, jax.Array):
                object.__setattr__(new, name, to_device(value, old.dtype))
        return new

    def get(self, path: str) -> Any:
        """The value at a dotted path, such as `"task.position[0]"`."""
        return paths.get(self, path)

    def replace(self, changes: Mapping[str, object]) -> Self:
        """A checked copy with new values, concrete or traced, at dotted paths."""
        return paths.replace(self, changes)

    def astype(self, dtype: DTypeLike) -> Self:
        """A copy that holds, and so computes in, `dtype`."""
        return cast(self, dtype)

    def __repr__(self) -> str:
        return describe(self)


def is_valid(root: Part) -> Bool[Array, ""]:
    """What the constructors check, for values that were traced when they ran."""
    checks = []
    for part in [root, *(node for _, node in paths.walk(root) if isinstance(node, Part))]:
        checks += [holds for holds, _ in part.requirements()]
        for field in dataclasses.fields(part):
            rule, value = field.metadata.get("rule"), getattr(part, field.name)
            if isinstance(rule, Quantity) and value is not None:
                checks.append(rule.holds(value))
    xp = namespace(checks)
    return xp.all(xp.array(checks))


def revalidated(node: Any) -> Any:
    """`node` built again by its constructors, which `eqx.tree_at` and `jax.tree.map` skip."""
    if isinstance(node, tuple) and any(isinstance(item, Part) for item in node):
        return tuple(map(revalidated, node))
    if not isinstance(node, Part):
        return node
    names = [field.name for field in dataclasses.fields(node)]
    return dataclasses.replace(node, **{name: revalidated(getattr(node, name)) for name in names})


def describe(value: object, width: int = 88) -> str:
    """`value` as it would be typed, with long arrays shortened."""
    if isinstance(value, jax.Array | np.ndarray) and (known := on_host(value)) is not None:
        if known.ndim > 1:
            return f"<{'×'.join(map(str, known.shape))} array>"
        items = [f"{item:.6g}" for item in known.ravel()[:5]]
        if known.size > 4:
            return f"({items[0]}, {items[1]}, …, {known[-1]:.6g})"
        return f"({', '.join(items)})" if known.ndim else items[0]
    if isinstance(value, Part):
        shown = [field.name for field in dataclasses.fields(value) if field.repr]
        fields = {name: getattr(value, name) for name in shown}
        name = type(value).__name__
        items = [f"{k}={describe(v, width - 4)}" for k, v in fields.items() if v is not None]
        ends = {f"{k}={describe(fields[k])}": f"  # {x}" for k, x in value.remarks().items()}
    elif isinstance(value, tuple):
        name, items, ends = "", [describe(item, width - 4) for item in value], {}
    else:
        return repr(value)
    line = f"{name}({', '.join(items)})"
    if len(line) <= width - 16 and "\n" not in line:
        return line
    body = "".join(f"\n{item},{ends.get(item, '')}" for item in items).replace("\n", "\n    ")
    return f"{name}({body}\n)"
