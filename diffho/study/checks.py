"""Turning a status from compiled code into an error that names its cause."""

from collections.abc import Callable
from typing import TypeVar

import jax

from .._core.arrays import on_host
from .._core.parts import revalidated
from .._core.status import Fault, Status
from ..reconstruction.base import UNSOLVED
from .data import FEWEST_PHOTONS
from .study import Study

T = TypeVar("T")

_MESSAGES = {
    Fault.NOT_CONVERGED: "The observer's solve did not converge; `evaluate` gives its lower bound. "
    "Raise observer.max_iterations or observer.tolerance.",
    Fault.DATA_NOT_CONVERGED: "The solve for the data's own SNR did not converge, since the noise "
    "is too strongly correlated. Lower the blur or the extra noise, raise task.clutter.tolerance, "
    "or use float64.",
    Fault.NO_SIGNAL: "The data hold no usable signal: the two classes give identical data. Is "
    "task.signal the same as task.alternative, or does it fall between the rays of "
    "geometry.subsamples?",
    Fault.STARVED: "The scan is starved: rays that the figure depends on have as few as "
    f"{{photons:.2g}} photons a bin. Below {FEWEST_PHOTONS}, the noise of log data is not "
    "Gaussian. Raise measurement.photons or measurement.mas, or check task.background "
    "(attenuations are in 1/mm).",
    Fault.BAD_VARIANCE: "task.background makes the noise variance negative or infinite "
    "(attenuations are in 1/mm), or else computed scatter cannot reach its tolerance.",
    Fault.UNSOLVED: UNSOLVED,
    Fault.FIELD_TOO_SMALL: "reconstruction.field does not cover the body, or the middle of the "
    "roi. It must hold all of task.background that the rays cross. Enlarge it, or leave it out.",
    Fault.OUTGREW_LAYOUT: "The values outgrew the sizes that the study was compiled for. Give "
    "finite bounds, raise study.headroom, or set geometry.subsamples to None.",
    Fault.INVALID: "The values do not make a valid study.",
}


def require_study(study: object) -> None:
    if not isinstance(study, Study):
        raise ValueError(f"Expected a diffho Study; got {type(study).__name__}.")


def require_one_image(study: Study, purpose: str) -> None:
    require_study(study)
    if study.image_shape != study.grid_shape:
        raise ValueError(
            f"{purpose} is for one image, and this study has one for each energy channel. Give the "
            "reconstruction an output, such as Monoenergetic(70)."
        )


def explained(status: Status) -> str:
    """What a concrete status that is not `Fault.NONE` means."""
    return _MESSAGES[Fault(int(status.code))].format(photons=float(status.photons))


def checked(compute: Callable[[Study], tuple[T, Status]], study: Study) -> T:
    """`compute`'s result. If its status is concrete and unusable, an error that says why."""
    require_study(study)
    result, status = compute(study.specialised())
    if (known := on_host(jax.block_until_ready(status))) is None or known.is_usable:
        return result
    # `eqx.tree_at` and `optax.apply_updates` skip the checks, and leave the layout as it was.
    rebuilt = revalidated(study)
    if known.code == Fault.OUTGREW_LAYOUT and rebuilt.layout != study.layout:
        return checked(compute, rebuilt)
    raise ValueError(explained(known))
