"""What the observer has to tell apart."""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import final

import jax
from jaxtyping import Array, Float

from .._core.arrays import Real
from .._core.fields import POINT, component, quantity
from .._core.parts import Part, Requirement
from ..geometry import AbstractGeometry, Envelope
from ..measurement import AbstractMeasurement, Classes, PowerLaw
from ..measurement.composition import nesting_requirements
from ..phantoms import AbstractPhantom, AbstractShape


def _any(conditions: Iterable[Array | bool]) -> Array | bool:
    return functools.reduce(operator.or_, conditions, False)


@final
class Task(Part):
    """Detecting `signal` in `background`, or telling it from `alternative`."""

    background: AbstractPhantom = component("the known object", AbstractPhantom)
    signal: AbstractPhantom = component("what one class holds", AbstractPhantom)
    alternative: AbstractPhantom | None = component(
        "what the other class holds; left out, nothing", AbstractPhantom, default=None
    )
    position: Float[Array, " axis"] = quantity(
        "where the signal lies, as (x, y[, z])", "mm", shapes=POINT, default=(0.0, 0.0)
    )
    clutter: PowerLaw | None = component(
        "random anatomy in the background; left out, none", PowerLaw, default=None, kw_only=True
    )

    def _phantoms(self) -> list[AbstractPhantom]:
        return [p for p in (self.background, self.signal, self.alternative) if p is not None]

    def requirements(self) -> Iterator[Requirement]:
        if any(shape.displaces for phantom in self._phantoms() for shape in phantom.shapes()):
            yield from nesting_requirements(*self.classes())
        if self.alternative is None:
            shapes = self.signal.shapes()
            peaks = [s.attenuation if s.hounsfield is None else s.hounsfield for s in shapes]
            yield (
                _any(peak is None or peak != 0 for peak in peaks),
                "task.signal has zero attenuation or contrast, so the two classes are identical.",
            )
            return
        both = (self.signal, self.alternative)
        if len(set(map(jax.tree.structure, both))) == 1:
            pairs = zip(*map(jax.tree.leaves, both), strict=True)
            yield (
                _any(a.shape != b.shape or (a != b).any() for a, b in pairs),
                "task.signal and task.alternative are identical, so no observer can tell the "
                "classes apart.",
            )

    def check(self, measurement: AbstractMeasurement, geometry: AbstractGeometry) -> None:
        """Raise if this scanner cannot measure it."""
        measurement.check(self.classes(), geometry)
        needs_energy = self.clutter is not None and self.clutter.materials is not None
        if needs_energy and getattr(measurement, "energy", True) is None:
            raise ValueError(
                f"task.clutter.materials needs an energy. Give {type(measurement).__name__} one "
                "in keV, as energy=…, or use Polyenergetic."
            )

    def inserts(self) -> tuple[AbstractShape, ...]:
        """The shapes that differ between the classes, not yet moved to `position`."""
        return Classes(self.background, self.signal, self.alternative).inserts()

    def classes(self) -> Classes:
        alternative = None if self.alternative is None else self.alternative.moved(self.position)
        return Classes(self.background, self.signal.moved(self.position), alternative)

    def envelopes(self, padding: Real = 0.0) -> list[Envelope]:
        """Cylinders, `padding` mm wider than need be, round all that differs between classes."""
        return [
            Envelope(shape.center, *(size + padding for size in shape.reach()))
            for shape in self.classes().inserts()
        ]
