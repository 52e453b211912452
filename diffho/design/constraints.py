"""Limits that hold exactly at every step, because the exposure is rescaled to meet them."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Self, final

import jax.numpy as jnp
import numpy as np

from .._core.arrays import Real, Scalar, is_traced, on_host
from .._core.fields import choice, quantity
from .._core.parts import Part
from ..measurement.dose import CTDI_RADII, TOLERANCE
from ..study import Study, ctdi, dose, glandular_dose

# Within this fraction of `max_mas`, the exposure bends from the dose's limit to the tube's.
# Optima often lie just where the two meet, and a search could not settle on a corner.
BEND = 0.01
# A tube that gives less than this share of the dose is taken for a mistake.
LEAST_REACHED = 0.1


def exposure_paths(study: Study) -> list[str]:
    """Those of the photons or the mAs, to which every dose is proportional."""
    model = study.measurement
    return [f"measurement.{start}{model.exposure_field}" for start in model.sources()]


def exposures(study: Study, total: Real) -> dict[str, Real]:
    """The values at `exposure_paths` that add up to `total`, in the study's proportions."""
    paths = exposure_paths(study)
    if len(paths) == 1:
        return {paths[0]: total}
    return {path: total * (study.get(path) / study.measurement.exposure()) for path in paths}


def require_photons(study: Study, purpose: str) -> None:
    if not study.measurement.counts_photons:
        name = type(study.measurement).__name__
        raise ValueError(f"{purpose} needs a measurement that counts photons; {name} does not.")


def require_mas(study: Study, purpose: str) -> None:
    if study.measurement.exposure_field != "mas":
        raise ValueError(f"{purpose} needs measurement.mas, and this study counts photons.")


class AbstractConstraint(Part):
    transports_photons: ClassVar[bool] = False

    @abc.abstractmethod
    def exposure(self, study: Study) -> Scalar:
        """The photons or mAs with which `study` meets the constraint, whose limit is set."""

    @abc.abstractmethod
    def held_at(self, start: Study | None) -> Self:
        """A copy whose limit, if it is not set, is that of `start`."""

    def __call__(self, study: Study, start: Study | None = None) -> Study:
        """`study`, made to meet the constraint. A limit that is not set is that of `start`."""
        self.check(study, ())
        design = self.held_at(start).applied(study)
        if not is_traced(design) and (reason := self.out_of_reach(design, start)):
            raise ValueError(reason)
        return design

    def applied(self, study: Study) -> Study:
        return study.replace(exposures(study, self.exposure(study)))

    def check(self, start: Study, free: Sequence[str]) -> None:
        name = type(self).__name__
        require_photons(start, name)
        for path in {"measurement.photons", "measurement.mas"} & set(free):
            raise ValueError(f"{name} sets {path}, so that cannot be free as well.")

    def holds_back(self, design: Study) -> bool:
        """Whether the tube's limit sets the exposure of a concrete `design`."""
        return False

    def out_of_reach(self, design: Study, start: Study | None) -> str | None:
        """Why a concrete `design` is far from meeting the constraint, if it is."""
        return None

    def _start(self, start: Study | None) -> Study:
        if start is None:
            name = type(self).__name__
            raise ValueError(
                f"{name}() has no limit to hold here. Give it one, as {name}(value), or pass the "
                "study whose own it keeps as `start`."
            )
        return start


@final
class FixedPhotons(AbstractConstraint):
    """The scan's total stays the same, however tube current shares it among the views."""

    total: Scalar | None = quantity("left out, the start's", "photons", "positive", default=None)

    def exposure(self, study: Study) -> Scalar:
        assert self.total is not None
        return self.total

    def held_at(self, start: Study | None) -> Self:
        if self.total is not None:
            return self
        return dataclasses.replace(self, total=self._start(start).measurement.exposure())

    def check(self, start: Study, free: Sequence[str]) -> None:
        super().check(start, free)
        if start.measurement.exposure_field != "photons":
            raise ValueError(
                "FixedPhotons needs measurement.photons, and this study has mas, which stays fixed "
                "unless it is free. To hold a dose, use FixedDose."
            )


@final
class FixedDose(AbstractConstraint):
    """One measure of dose stays the same: by default, the energy that the start's body absorbs.

    A design that would need more than `max_mas` gets that, and so less than the dose.
    """

    transports_photons: ClassVar[bool] = True

    energy: Scalar | None = quantity("as `dose` gives it", "mJ", "positive", default=None)
    ctdi: Scalar | None = quantity("CTDIvol", "mGy", "positive", default=None, kw_only=True)
    glandular: Scalar | None = quantity(
        "mean glandular dose", "mGy", "positive", default=None, kw_only=True
    )
    max_mas: Scalar | None = quantity(
        "the most that the tube can give in one scan", "mAs", "positive", default=None, kw_only=True
    )
    phantom: str = choice("the phantom for ctdi", *CTDI_RADII, kw_only=True)

    def _given(self) -> list[str]:
        return [name for name in ("energy", "ctdi", "glandular") if getattr(self, name) is not None]

    def completed(self) -> dict[str, object]:
        if len(given := self._given()) > 1:
            raise ValueError(f"FixedDose holds one measure of dose; got {' and '.join(given)}.")
        return {}

    def _measured(self, study: Study) -> Scalar:
        if self.ctdi is not None:
            return ctdi(study, self.phantom)
        present = dose(study) if self.glandular is None else glandular_dose(study)
        if (known := on_host(present)) is not None and not known > 0:
            raise ValueError(
                "FixedDose cannot be met: task.background absorbs nothing of the beam."
            )
        return present

    def held_at(self, start: Study | None) -> Self:
        if self._given():
            return self
        return dataclasses.replace(self, energy=self._measured(self._start(start)))

    def exposure(self, study: Study) -> Scalar:
        limit = getattr(self, self._given()[0])
        needed = study.measurement.exposure() * limit / self._measured(study)
        if self.max_mas is None:
            return needed
        excess = jnp.log(needed / self.max_mas)
        bent = self.max_mas * jnp.exp(-jnp.square(jnp.minimum(excess - BEND, 0)) / (4 * BEND))
        return jnp.where(excess < -BEND, needed, bent)

    def check(self, start: Study, free: Sequence[str]) -> None:
        super().check(start, free)
        if self.max_mas is not None:
            require_mas(start, "FixedDose.max_mas")

    def holds_back(self, design: Study) -> bool:
        if self.max_mas is None:
            return False
        # An optimum often lies in the bend, and other photons may set its exposure just below it.
        threshold = np.exp(-BEND - 2 * TOLERANCE) * self.max_mas
        return bool(np.asarray(design.measurement.exposure()) >= threshold)

    def out_of_reach(self, design: Study, start: Study | None) -> str | None:
        if not self.holds_back(design):
            return None
        held = self.held_at(start)
        (name,), reached = held._given(), float(self._measured(design))
        limit, unit = float(getattr(held, name)), "mJ" if name == "energy" else "mGy"
        if reached >= LEAST_REACHED * limit:
            return None
        mas = float(design.measurement.exposure())
        return (
            f"The tube cannot reach {name} = {limit:.3g} {unit}: max_mas = {mas:.3g} gives "
            f"{reached:.3g} {unit}, and it would take {mas * limit / reached:.3g} mAs. Lower the "
            "dose, raise max_mas or the kVp, or thin the filters."
        )
