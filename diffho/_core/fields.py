"""Field declarations: what a part's field may hold, in which unit, and how it is converted."""

import dataclasses
import difflib
import numbers
from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .arrays import T, is_traced, namespace, on_host, to_device

Shapes = tuple[tuple[int | None, ...], ...]

SCALAR: Shapes = ((),)
VECTOR: Shapes = ((None,),)
SCALAR_OR_VECTOR: Shapes = ((), (None,))
POINT: Shapes = ((2,), (3,))
SCALAR_OR_POINT: Shapes = ((), (2,), (3,))

# The `maximum` of a relative tolerance. A value of 1 or more can only be a percentage.
MAX_TOLERANCE = 0.5
# The most likely cause of a value outside its limits, for each unit.
_UNIT_HINTS = {
    "": "It is a fraction, not a percentage.",
    "g/cm³": "Divide kg/m³ or mg/mL by 1000.",
    "keV": "Divide eV by 1000.",
    "mm": "Convert from m, cm or µm.",
    "1/mm": "Convert from 1/cm or HU.",
    "rad": "Convert degrees with numpy.deg2rad.",
}


def suggestion(word: str, options: Iterable[str]) -> str:
    """The end of an error message about an unknown word: the nearest option, or all of them."""
    options = list(options)
    nearest = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(options)}."


def _describe(shape: tuple[int | None, ...]) -> str:
    if len(shape) > 1:
        return f"a {len(shape)}-D array"
    if not shape:
        return "one number"
    return "a list of numbers" if shape[0] is None else f"{shape[0]} numbers"


@dataclasses.dataclass(frozen=True)
class Quantity:
    """A real array leaf. `minimum` and `maximum` bound its magnitude, to catch a wrong unit."""

    unit: str
    sign: Literal["any", "positive", "non-negative"]
    shapes: Shapes
    minimum: float | None = None
    maximum: float | None = None

    def holds(self, value: jax.Array | np.ndarray) -> jax.Array | np.bool_:
        xp = namespace(value)
        allowed = xp.isfinite(value)
        if self.sign != "any":
            allowed &= value > 0 if self.sign == "positive" else value >= 0
        if self.minimum is not None:
            allowed &= xp.abs(value) >= self.minimum
        if self.maximum is not None:
            allowed &= xp.abs(value) <= self.maximum
        return xp.all(allowed)

    def check(self, value: Any, label: str) -> None:
        if self.holds(value):
            return
        value_text = np.array2string(value, threshold=8, separator=", ")
        if not Quantity(self.unit, self.sign, self.shapes).holds(value):
            expected = "finite" if self.sign == "any" else f"finite and {self.sign}"
            raise ValueError(f"{label} must be {expected}; got {value_text}.")
        hint = _UNIT_HINTS.get(self.unit, "Check its unit.")
        raise ValueError(f"{label} must be {self.describe_limits()}; got {value_text}. {hint}")

    def describe_limits(self) -> str:
        limits = {"at least": self.minimum, "at most": self.maximum}
        text = " and ".join(f"{name} {x:g}" for name, x in limits.items() if x is not None)
        return f"{text} {self.unit}".rstrip() + " in magnitude" * (self.sign == "any")

    def convert(self, value: ArrayLike, label: str) -> jax.Array:
        try:
            array = jnp.asarray(value) if is_traced(value) else value
            array = array if isinstance(array, jax.Array) else np.asarray(array)
        except ValueError:
            array = np.asarray(None)
        if array.dtype.kind not in "fiu" or not any(map(_matches(array.shape), self.shapes)):
            wanted = " or ".join(map(_describe, self.shapes))
            got = f"shape {array.shape}" if array.dtype.kind in "fiu" else repr(value)
            raise ValueError(f"{label} must be {wanted}; got {got}.")
        if (known := on_host(array)) is not None:
            self.check(known, label)
        keeps_single = isinstance(array, jax.Array) and array.dtype == np.float32
        return to_device(array, np.float32 if keeps_single else jnp.result_type(float))


def _matches(shape: tuple[int, ...]) -> Callable[[tuple[int | None, ...]], bool]:
    return lambda pattern: (
        len(pattern) == len(shape)
        and all(
            size > 0 and wanted in (None, size) for size, wanted in zip(shape, pattern, strict=True)
        )
    )


@dataclasses.dataclass(frozen=True)
class Count:
    """A static whole number, or a tuple of them if `per_axis`."""

    minimum: int
    maximum: int
    per_axis: bool

    def convert(self, value: Any, label: str) -> Any:
        if is_traced(value):
            raise ValueError(f"{label} is a count and cannot be traced; vary it with `sweep`.")
        if self.per_axis and np.shape(value) in POINT:
            return tuple(self._one(item, label) for item in value)
        return self._one(value, label)

    def _one(self, value: Any, label: str) -> int:
        if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
            value = value.item()
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (real and self.minimum <= value <= self.maximum and value == int(value)):
            raise ValueError(
                f"{label} must be a whole number from {self.minimum} to {self.maximum:,}; "
                f"got {value!r}."
            )
        return int(value)


@dataclasses.dataclass(frozen=True)
class Setting:
    """A static positive number that steers an algorithm and is no design variable."""

    maximum: float | None = None

    def as_quantity(self) -> Quantity:
        return Quantity("", "positive", SCALAR, maximum=self.maximum)

    def convert(self, value: ArrayLike, label: str) -> float:
        if is_traced(value):
            raise ValueError(f"{label} is a setting and cannot be traced; vary it with `sweep`.")
        return float(np.asarray(self.as_quantity().convert(value, label)))


@dataclasses.dataclass(frozen=True)
class Choice(Generic[T]):
    """A static mode."""

    options: tuple[T, ...]

    def convert(self, value: Any, label: str) -> T:
        if np.ndim(value) or value not in self.options:
            hint = suggestion(str(value), map(str, self.options))
            raise ValueError(f"{label} cannot be {value!r}. {hint}")
        return self.options[self.options.index(value)]


@dataclasses.dataclass(frozen=True)
class Component:
    """Another part, or a tuple of them if `many`."""

    kinds: tuple[type, ...]
    many: bool

    def convert(self, value: object, label: str) -> object:
        items = tuple(value) if self.many and isinstance(value, list | tuple) else (value,)
        for item in items or (value,):
            if not isinstance(item, self.kinds):
                names = " or ".join(kind.__name__.removeprefix("Abstract") for kind in self.kinds)
                raise ValueError(f"{label} must be a diffho {names}; got {item!r}.")
        return items if self.many else value


Rule = Quantity | Count | Setting | Choice | Component


def _field(rule: Rule, about: str, default: object, kw_only: bool) -> Any:
    static = not isinstance(rule, Quantity | Component)
    metadata = {"rule": rule, "about": about}
    given = {"default_factory": default} if isinstance(default, type) else {"default": default}
    return eqx.field(static=static, metadata=metadata, kw_only=kw_only, **given)


def meaning(field: dataclasses.Field) -> str:
    """What a field is for, and its unit. Study files and `help` both show this."""
    unit = getattr(field.metadata.get("rule"), "unit", "")
    return field.metadata.get("about", "") + (f" [{unit}]" if unit else "")


def documented(field: dataclasses.Field) -> str:
    """`meaning`, with any modes to choose from, and the default."""
    sentences = [meaning(field)]
    if isinstance(rule := field.metadata.get("rule"), Choice):
        sentences.append(f"One of {', '.join(map(repr, rule.options))}")
    if isinstance(field.default_factory, type):
        sentences.append(f"Default: {field.default_factory.__name__}()")
    elif field.default is not dataclasses.MISSING:
        sentences.append(f"Default: {field.default!r}")
    return ". ".join(sentences) + "."


def quantity(
    about: str,
    unit: str = "",
    sign: Literal["any", "positive", "non-negative"] = "any",
    *,
    shapes: Shapes = SCALAR,
    minimum: float | None = None,
    maximum: float | None = None,
    default: object = dataclasses.MISSING,
    kw_only: bool = False,
) -> Any:
    """Declare a differentiable leaf. A default of None makes any kind of field optional."""
    return _field(Quantity(unit, sign, shapes, minimum, maximum), about, default, kw_only)


def count(
    about: str,
    maximum: int,
    *,
    minimum: int = 1,
    per_axis: bool = False,
    default: object = dataclasses.MISSING,
    kw_only: bool = False,
) -> Any:
    return _field(Count(minimum, maximum, per_axis), about, default, kw_only)


def setting(
    about: str,
    *,
    maximum: float | None = None,
    default: object = dataclasses.MISSING,
    kw_only: bool = False,
) -> Any:
    return _field(Setting(maximum), about, default, kw_only)


def choice(about: str, *options: str | bool | None, kw_only: bool = False) -> Any:
    """Declare a mode; the first option is the default."""
    return _field(Choice(options), about, options[0], kw_only)


def component(
    about: str,
    *kinds: type,
    many: bool = False,
    default: object = dataclasses.MISSING,
    kw_only: bool = False,
) -> Any:
    """Declare a nested part. A class as `default` is called to make it."""
    return _field(Component(kinds, many), about, default, kw_only)
