"""What a format's reader returns, and the helpers that all readers share."""

import contextlib
import dataclasses
import importlib
import logging
import math
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import final

import numpy as np
from jaxtyping import Float, Real

from .._core.memory import TooLargeError, require_memory
from .exposure import Exposure

MAX_IMAGES = 1_000_000
_PROGRAMMING_ERRORS = (AttributeError, TypeError, NameError, AssertionError)
# Parsers raise these on malformed data. This package reports such data as `OSError` or `EOFError`,
# so in its own frames they are defects.
_PARSER_ERRORS = (ValueError, KeyError, IndexError, ZeroDivisionError)

Image = Real[np.ndarray, "y x"]


class ImageFileError(ValueError):
    """An image file is damaged, or holds what cannot be read as grey images."""


@final
@dataclasses.dataclass(frozen=True)
class Stack:
    """Images known from their headers alone. `load`, called once, yields those at given indices.

    A stack without `load` only describes a page or a frame, for comparing with others.
    """

    name: str
    shape: tuple[int, ...]
    load: Callable[[Sequence[int]], Iterable[Image]] = lambda indices: ()
    spacing: tuple[float, ...] | None = None
    origin: tuple[float, ...] | None = None
    direction: Float[np.ndarray, "3 3"] = dataclasses.field(default_factory=lambda: np.eye(3))
    # Each image's slice number, where some slices were scanned more than once.
    slices: Sequence[int] | None = None
    # The frames of a DICOM series, each of which has its own origin and scan settings.
    parts: Sequence["Stack"] = ()
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    series: str | None = None
    # The index of each part's position along the normal. Empty if the positions are unknown.
    position_indices: Sequence[int] = ()
    exposure: Exposure = dataclasses.field(default_factory=dict)
    unit: str | None = None

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or min(self.shape) < 1:
            raise ImageFileError(
                f"{self.name} has shape {self.shape}. Save it as [y, x] or [image, y, x]."
            )
        if self.shape[0] > MAX_IMAGES:
            raise TooLargeError(
                f"{self.name} claims {self.shape[0]:,} images, and the limit is {MAX_IMAGES:,}. "
                "Check its header."
            )
        if self.spacing and not all(0 < value < np.inf for value in self.spacing):
            raise ImageFileError(
                f"{self.name} gives the spacing {self.spacing}, which must be positive. "
                "Correct its header."
            )


def stack_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """An array's shape as (images, y, x), if it has at most one long axis before y and x."""
    leading = [n for n in shape[:-2] if n != 1] or [1]
    return (*leading, *shape[-2:]) if len(shape) > 1 else tuple(shape)


def colour_error(name: object) -> ImageFileError:
    return ImageFileError(
        f"{name} holds colour or several values a pixel. Export the images as grey values, in "
        "the order [image, y, x] (with tifffile, give photometric='minisblack')."
    )


def grey(pixels: Real[np.ndarray, "y x *channel"], name: object) -> Image:
    """The values of a grey image, also if it is saved as RGB or with an alpha that is uniform."""
    if pixels.shape[2:] in ((), (1,)):
        return pixels.reshape(pixels.shape[:2])
    colours, alpha = np.split(pixels, [3 if pixels.shape[2] > 2 else 1], axis=2)
    if pixels.shape[2] > 4 or (colours != colours[..., :1]).any() or (alpha != alpha[0, 0]).any():
        raise colour_error(name)
    return colours[..., 0]


def require_real(dtype: np.dtype, name: object) -> None:
    if dtype.kind not in "fiub":
        raise ImageFileError(f"{name} holds values of type {dtype}. Save it as real numbers.")


def require_room(name: object, shape: Sequence[int], bytes_each: float) -> None:
    what = f"{name}: {' × '.join(map(str, shape))} pixels"
    cure = "Check the size in the header, or read fewer images."
    require_memory(math.prod(map(float, shape)) * bytes_each, what, cure, on_host=True)


def optional(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'These images need {module}. In diffho\'s folder, run: pip install ".[images]"',
            name=module,
        ) from error


def _is_data_error(error: Exception) -> bool:
    """Whether a file's content caused `error`, as opposed to a defect or a changed API."""
    if isinstance(error, _PROGRAMMING_ERRORS):
        return False
    *_, (innermost_frame, _) = traceback.walk_tb(error.__traceback__)
    is_from_diffho = innermost_frame.f_globals.get("__package__") == __package__
    return not (is_from_diffho and type(error) in _PARSER_ERRORS)


@contextlib.contextmanager
def reading(name: object, library: str = "numpy") -> Iterator[list[logging.LogRecord]]:
    """Convert data errors to an `ImageFileError` that names the file, and collect log records.

    Programming errors propagate unchanged, with the file's name in a note.
    """
    logged: list[logging.LogRecord] = []

    def withhold(record: logging.LogRecord) -> bool:
        logged.append(record)
        return False

    logging.getLogger(library).addFilter(withhold)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield logged
    except (ImageFileError, MemoryError, ImportError, PermissionError):
        raise
    except FileNotFoundError as error:
        raise ImageFileError(f"{name} needs a file that is missing ({error}).") from error
    except Exception as error:
        if not _is_data_error(error):
            error.add_note(f"Raised while reading {name}.")
            raise
        raise ImageFileError(
            f"{name} cannot be read; it may be truncated or damaged "
            f"({' '.join(str(error).split())}). Copy or export it again."
        ) from error
    finally:
        logging.getLogger(library).removeFilter(withhold)
