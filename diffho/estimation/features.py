"""The numbers that stand for an image in a fit: its pixels, or its channel responses."""

import dataclasses
import math
from typing import final

import jax
import numpy as np
from jaxtyping import Float

from .._core.fields import Component
from .._core.programs import compiled
from ..observers import AbstractChannels, AbstractObserver, CustomChannels, EyeFilter
from ..observers.located import Center
from ..observers.subspace import Span
from .images import PerAxis, Stack, batches, offsets

Rows = Float[np.ndarray, "image feature"]


@compiled
def _span(channels: AbstractChannels, axes: tuple[np.ndarray, ...]) -> Span:
    return Span.of(channels.spanning_images(axes))  # type: ignore[arg-type]


def placed(
    part: AbstractChannels | AbstractObserver | None,
    shape: tuple[int, ...],
    pixel_size: PerAxis | None,
    center: Center,
) -> tuple[np.ndarray, ...]:
    """The pixels' offsets from the signal, as channels or an observer need them."""

    def is_sized(node: object) -> bool:
        sized = isinstance(node, AbstractChannels | EyeFilter)
        return sized and not isinstance(node, CustomChannels)

    if pixel_size is None and any(map(is_sized, jax.tree.leaves(part, is_leaf=is_sized))):
        raise ValueError(
            "Channels and eye filters are sized in mm, so give the images' `pixel_size`. "
            "With pixel_size=1 their sizes are read as pixels."
        )
    return offsets(shape, 1.0 if pixel_size is None else pixel_size, center)


@final
@dataclasses.dataclass(frozen=True)
class Features:
    """The pixels of images of `shape`, or their responses to the orthonormal rows of `basis`."""

    shape: tuple[int, ...]
    basis: Float[np.ndarray, "feature pixel"] | None = None

    @staticmethod
    def of(
        shape: tuple[int, ...],
        channels: AbstractChannels | None,
        pixel_size: PerAxis | None,
        center: Center,
    ) -> "Features":
        axes = placed(channels, shape, pixel_size, center)
        if channels is None:
            return Features(shape)
        Component((AbstractChannels,), many=False).convert(channels, "channels")
        span = jax.device_get(_span(channels, axes))
        if not span.independent.any():
            raise ValueError("The channels are zero at every pixel; check their size and unit.")
        if not span.resolved:
            raise ValueError(
                f"On images of shape {shape} the channels are so nearly redundant that rounding "
                "hides part of their span. Check their size and unit, or use fewer channels or "
                "larger images."
            )
        return Features(shape, span.basis[span.independent].astype(float))

    @property
    def count(self) -> int:
        return math.prod(self.shape) if self.basis is None else len(self.basis)

    def __call__(self, stack: Stack) -> Rows:
        if self.basis is None:
            return np.asarray(stack, float).reshape(len(stack), -1)
        pixels = Features(self.shape)
        parts = batches(len(stack), pixels.count)
        return np.concatenate([pixels(stack[part]) @ self.basis.T for part in parts])

    def image(self, weights: Float[np.ndarray, " feature"]) -> Float[np.ndarray, "*pixel"]:
        """The template whose score is that of `weights`."""
        return (weights if self.basis is None else weights @ self.basis).reshape(self.shape)

    def require_images(self, total: int, spare: int, purpose: str) -> None:
        if total < self.count + spare:
            what = "pixels" if self.basis is None else "independent channels"
            cure = "a smaller ROI or channels" if self.basis is None else "fewer channels"
            raise ValueError(
                f"{purpose} on {self.count:,} {what} needs at least {self.count + spare:,} images "
                f"in the two classes together; got {total:,}. Use more images, or {cure}."
            )

    def require_noise(self, stacks: list[Stack]) -> None:
        """Refuse constant pixels, unless channels mix them with noisy ones."""
        constant = unchanging_pixels(stacks)
        if self.basis is None and constant.any():
            first = tuple(map(int, np.argwhere(constant)[0]))
            raise ValueError(
                f"{constant.sum():,} pixels, the first at index {first}, are constant in each "
                "class, so their noise cannot be inverted. Crop them out, or use channels."
            )


def unchanging_pixels(stacks: list[Stack]) -> np.ndarray:
    """Where every class is constant. That may not be everywhere."""
    constant = np.all([stack.min(axis=0) == stack.max(axis=0) for stack in stacks], axis=0)
    if constant.all():
        raise ValueError(
            "Every pixel is constant in each class. Give images with independent noise."
        )
    return constant
