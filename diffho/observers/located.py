"""Stacks of images that remember where their signal lies."""

from typing import Any, Self, TypeVar, final

import numpy as np
from jaxtyping import Array, Float

Center = Float[np.ndarray, " axis"]
Stack = TypeVar("Stack", np.ndarray, Array)


@final
class LocatedImages(np.ndarray):
    """A NumPy stack [image, (z,) y, x] whose signal is at `center`.

    Choosing among the images and arithmetic keep `center`. Slicing, flipping or transposing their
    pixels makes it None.
    """

    _center: Center | None = None
    _layout: tuple[tuple[int, ...], ...] = ()

    @property
    def center(self) -> Center | None:
        """The signal's pixel index as (x, y[, z])."""
        return self._center if self._layout == self._pixel_layout() else None

    def _pixel_layout(self) -> tuple[tuple[int, ...], ...]:
        strides = np.array(self.strides[1:])
        order = np.argsort(abs(strides[np.array(self.shape[1:]) > 1]))
        return self.shape[1:], tuple(strides < 0), tuple(order)

    def __array_finalize__(self, source: object) -> None:
        if isinstance(source, LocatedImages):
            self._center, self._layout = source.center, source._layout

    def __array_wrap__(
        self,
        array: np.ndarray,
        context: tuple[np.ufunc, tuple[object, ...], int] | None = None,
        scalar: bool = False,
    ) -> Any:
        if scalar or array.shape[1:] != self.shape[1:]:
            return array[()] if scalar else np.asarray(array)
        return super().__array_wrap__(array, context, scalar)

    def at_center(self, center: Center) -> Self:
        self._center, self._layout = center, self._pixel_layout()
        return self


def middle(shape: tuple[int, ...]) -> Center:
    return (np.array(shape[::-1]) - 1) / 2


def located(stack: Stack, center: Center) -> Stack | LocatedImages:
    """`stack`, made to remember `center` unless that is its middle."""
    if np.allclose(center, middle(stack.shape[1:]), rtol=0, atol=1e-3):
        return np.asarray(stack) if isinstance(stack, np.ndarray) else stack
    # A JAX array is copied, because NumPy's view of it could not be written to.
    array = stack if isinstance(stack, np.ndarray) else np.array(stack)
    return array.view(LocatedImages).at_center(center)


def center_of(*stacks: object) -> Center | None:
    """Where the first of `stacks` that remembers it has its signal."""
    known = (stack.center for stack in stacks if isinstance(stack, LocatedImages))
    return next((center for center in known if center is not None), None)
