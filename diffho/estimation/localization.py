"""Checking the signal's assumed centre against the images.

An estimator never moves its channels to the located peak, because the same images would then
choose the template and score it, which biases the estimate upwards. It refuses instead.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy import special

from ..observers import AbstractChannels, AbstractObserver, CustomChannels
from ..observers.located import Center, center_of, middle
from .images import PerAxis, Stack, batches, convert_center

Pixels = Float[np.ndarray, "*pixel"]

# The probability that noise alone gives a significant peak anywhere in the images.
FALSE_PEAK_PROBABILITY = 1e-4
# The standard deviation, in pixels, of the narrowest Gaussian matched filter.
MIN_FILTER_WIDTH = 0.7
# The image pairs whose differences estimate the noise that each filter passes.
NOISE_PAIR_COUNT = 4
# A signal is elsewhere if the centre responds with less than this fraction of the peak.
MAX_DISTANT_RESPONSE = 0.5
# A signal is off-centre if the peak's mirror image responds with less than this fraction of it.
# For a Gaussian signal, that is an offset at which a matched filter loses 2.6% of its SNR.
MAX_MIRROR_RESPONSE = 0.9
# The significance, in standard errors, that those two comparisons need.
DISTANT_Z_SCORE, MIRROR_Z_SCORE = 3.5, 5.0


class _Peak(NamedTuple):
    position: Center
    width: float


def resolve_center(
    center: PerAxis | None,
    inputs: Sequence[object],
    stacks: Sequence[Stack],
    reader: AbstractChannels | AbstractObserver | None,
    difference: Pixels | None = None,
) -> Center:
    """The given `center`, or else the one that `inputs` remember, or else the images' middle.

    `stacks` are the checked `inputs`. A default is verified if `reader` depends on it.
    """
    shape = stacks[0].shape[1:]
    if center is not None:
        return convert_center(center, shape)
    remembered = center_of(*inputs)
    center = middle(shape) if remembered is None else remembered
    if _depends_on_center(reader):
        hint = "Pass the signal's true position as `center`"
        require_signal_at(center, stacks, hint, difference, is_stated=remembered is not None)
    return center


def require_signal_at(
    center: Center,
    stacks: Sequence[Stack],
    hint: str,
    difference: Pixels | None = None,
    *,
    is_stated: bool = False,
) -> None:
    """Raise if the classes' mean difference is significantly elsewhere than at `center`.

    Args:
        center: the assumed pixel index, as (x, y[, z]).
        stacks: the images with the signal and those without it.
        hint: the error message's advice.
        difference: the exact mean difference, if it is known. One stack is then enough.
        is_stated: whether a study or a crop stated `center`. The signal may then be asymmetric
            about it, and only one that has left it is refused.
    """
    if min(map(len, stacks)) < 2:
        return
    is_exact = difference is not None
    if difference is None:
        difference = stacks[0].mean(axis=0, dtype=float) - stacks[1].mean(axis=0, dtype=float)
    if (peak := _find_peak(difference, stacks[-1])) is None:
        return
    # A signal that is symmetric or antisymmetric about the centre responds equally at the mirror.
    positions = (peak.position, center, 2 * center - peak.position)
    filters = np.array([_build_filter(difference.shape, x, peak.width).ravel() for x in positions])
    responses = filters @ difference.ravel()
    filters, responses = filters * np.sign(responses)[:, None], abs(responses)
    covariance = np.zeros((3, 3)) if is_exact else _estimate_covariance(stacks, filters)
    freedom = sum(map(len, stacks)) - 2

    def is_significant(weights: Sequence[float], probability: float) -> bool:
        variance = max(np.dot(weights, covariance @ weights), 0)
        threshold = -special.stdtrit(freedom, probability)
        return bool(responses @ weights > threshold * math.sqrt(variance))

    test_count = 2 * difference.size * len(list(_list_widths(difference.shape)))
    if not is_significant((1, 0, 0), FALSE_PEAK_PROBABILITY / test_count):
        return
    is_distant = responses[1:].max() < MAX_DISTANT_RESPONSE * responses[0] and all(
        is_significant(weights, special.ndtr(-DISTANT_Z_SCORE))
        for weights in ((1, -1, 0), (1, 0, -1))
    )
    is_off_center = is_significant((MAX_MIRROR_RESPONSE, 0, -1), special.ndtr(-MIRROR_Z_SCORE))
    if is_distant or (is_off_center and not is_stated):
        source = "the centre that the stacks remember" if is_stated else "the middle of the images"
        raise ValueError(
            f"The classes differ most near pixel {_format_position(peak.position)}, but the signal "
            f"was assumed to be at {source}, {_format_position(center)}. {hint}, in pixels from 0 "
            "as (x, y[, z]); an explicit centre is not checked."
        )


def _depends_on_center(reader: AbstractChannels | AbstractObserver | None) -> bool:
    def is_channels(node: object) -> bool:
        return isinstance(node, AbstractChannels)

    nodes = jax.tree.leaves(reader, is_leaf=is_channels)
    return any(is_channels(node) and not isinstance(node, CustomChannels) for node in nodes)


def _list_widths(shape: tuple[int, ...]) -> Iterator[float]:
    widths = (MIN_FILTER_WIDTH * 2 ** (step / 2) for step in itertools.count())
    return itertools.takewhile(lambda width: width <= max(max(shape) / 5, 1), widths)


def _build_kernels(
    size: int, positions: Float[np.ndarray, " position"], width: float
) -> Float[np.ndarray, "position size"]:
    """Gaussians of unit norm along one axis. Positions outside it move to its nearest end."""
    distances = np.arange(size) - np.clip(positions, -0.5, size - 0.5)[:, None]
    kernels = np.exp(-0.5 * np.minimum((distances / width) ** 2, 200))
    return kernels / np.linalg.norm(kernels, axis=1, keepdims=True)


def _build_filter(shape: tuple[int, ...], position: Center, width: float) -> Pixels:
    axes = zip(shape, position[::-1], strict=True)
    kernels = [_build_kernels(size, np.array([x]), width)[0] for size, x in axes]
    return functools.reduce(np.multiply.outer, kernels)


def _apply_filters(
    images: Float[np.ndarray, "image *pixel"], grid: Sequence[np.ndarray], width: float
) -> Float[np.ndarray, "image *position"]:
    """The matched filter's response at each position of `grid`, which is in array axis order."""
    for positions in grid:
        images = np.tensordot(images, _build_kernels(images.shape[1], positions, width), (1, 1))
    return images


def _find_peak(difference: Pixels, stack: Stack) -> _Peak | None:
    """The position and width of the Gaussian filter with the highest response over noise."""
    samples = np.asarray(stack[: 2 * min(NOISE_PAIR_COUNT, len(stack) // 2)], float)
    images = np.concatenate([difference[None], samples[::2] - samples[1::2]])
    best_ratio, best = 0.0, None
    for width in _list_widths(difference.shape):
        grid = [np.arange(0, size, max(width // 2, 1)) for size in difference.shape]
        responses = _apply_filters(images, grid, width)
        noise = np.sqrt(np.mean(responses[1:] ** 2))
        if noise > 0 and (ratio := abs(responses[0]).max() / noise) > best_ratio:
            best_ratio, best = ratio, _Peak(_locate_maximum(responses[0], grid), width)
    if best is None:
        return None
    steps = max(best.width // 2, 1) * np.linspace(-1, 1, 41)
    grid = [index + steps for index in best.position[::-1]]
    responses = _apply_filters(difference[None], grid, best.width)[0]
    return best._replace(position=_locate_maximum(responses, grid))


def _locate_maximum(
    responses: Float[np.ndarray, "*position"], grid: Sequence[np.ndarray]
) -> Center:
    indices = np.unravel_index(abs(responses).argmax(), responses.shape)
    return np.array([axis[index] for axis, index in zip(grid, indices, strict=True)], float)[::-1]


def _estimate_covariance(
    stacks: Sequence[Stack], filters: Float[np.ndarray, "filter pixel"]
) -> Float[np.ndarray, "filter filter"]:
    """The covariance of the filters' responses to the difference of the two sample means."""
    scatter = np.zeros((len(filters), len(filters)))
    for stack in stacks:
        parts = (stack[part] for part in batches(len(stack), filters.shape[1]))
        responses = np.concatenate([part.reshape(len(part), -1) @ filters.T for part in parts])
        scatter += (len(stack) - 1) * np.cov(responses.T)
    return scatter / (sum(map(len, stacks)) - 2) * sum(1 / len(stack) for stack in stacks)


def _format_position(position: Center) -> str:
    return f"({', '.join(f'{index:.1f}' for index in position)})"
