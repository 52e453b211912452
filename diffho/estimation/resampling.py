"""Drawing resamples, and turning the figures recomputed on them into a standard error."""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import final

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import DTypeLike
from scipy import special

from .._core.fields import Choice, Count
from .images import batches

# For each group of images, the ones that make up each resample.
Picks = Sequence[Int[np.ndarray, "resample _image"]]

MAX_RESAMPLES = 1_000_000
# With fewer resamples in a batch, its matrix products wait on memory.
MATRIX_ROWS = 64


def tail(confidence: float) -> float:
    """The probability left out on each side of an interval."""
    if not (isinstance(confidence, numbers.Real) and 0 < float(confidence) < 1):
        raise ValueError(f"confidence must lie between 0 and 1, as 0.95 does; got {confidence!r}.")
    return (1 - float(confidence)) / 2


@final
@dataclasses.dataclass(frozen=True)
class Options:
    """The interval that was asked for."""

    interval: str
    confidence: float
    resamples: int
    seed: int

    @staticmethod
    def checked(
        offered: tuple[str, ...], interval: str, confidence: float, resamples: int, seed: int
    ) -> "Options":
        tail(confidence)
        Count(2, MAX_RESAMPLES, per_axis=False).convert(resamples, "resamples")
        Count(0, 2**64, per_axis=False).convert(seed, "seed")
        interval = Choice(offered).convert(interval, "interval")
        return Options(interval, float(confidence), int(resamples), int(seed))

    @property
    def is_bootstrap(self) -> bool:
        return self.interval.endswith("bootstrap")

    def draws(self, sizes: Sequence[int]) -> Iterator[Picks]:
        """Batches of bootstrap resamples, the same for any images in groups of these sizes."""
        generator = np.random.default_rng(self.seed)
        for part in batches(self.resamples, sum(sizes), fewest=MATRIX_ROWS):
            yield [generator.integers(n, size=(part.stop - part.start, n)) for n in sizes]


def multiplicities(picks: Picks, dtype: DTypeLike) -> Float[np.ndarray, "resample image"]:
    """How often each image is in each resample, with the groups side by side."""
    counts = [np.bincount(_flat(p).ravel(), minlength=p.size).reshape(p.shape) for p in picks]
    return np.concatenate(counts, axis=1, dtype=dtype)


def picked(values: Float[np.ndarray, "resample image"], picks: np.ndarray) -> np.ndarray:
    """Each resample's own values, at the images that it holds."""
    return values.take(_flat(picks))


def _flat(picks: Int[np.ndarray, "resample image"]) -> Int[np.ndarray, "resample image"]:
    return picks + np.arange(0, picks.size, picks.shape[1])[:, None]


@final
@dataclasses.dataclass(frozen=True)
class Spread:
    """Deviations of a figure under resampling, scaled so that their squares sum to its variance.

    Two figures from matched images with one `scheme` have matched deviations, whose difference
    belongs to the difference of the figures.
    """

    deviations: Float[np.ndarray, " resample"]
    degrees_of_freedom: float
    scheme: str

    @staticmethod
    def of(groups: Sequence[np.ndarray], sizes: Sequence[int], options: Options) -> "Spread":
        """From each group's leave-one-out values, or from one array of bootstrap values."""
        deviations = []
        for values in groups:
            n = len(values)
            # A resample of very few scores can have no variance, and so no SNR.
            finite = np.isfinite(values)
            centred = np.where(finite, values - (values[finite].mean() if finite.any() else 0), 0)
            deviations.append(
                centred * math.sqrt(1 / (n - 1) if options.is_bootstrap else 1 - 1 / n)
            )
        # Satterthwaite's rule, for a variance to which each group adds in proportion to 1/size.
        freedom = sum(1 / n for n in sizes) ** 2 / sum(1 / (n * n * (n - 1)) for n in sizes)
        drawn = f"{options.resamples} resamples with seed {options.seed}"
        scheme = f"{drawn if options.is_bootstrap else 'a jackknife'} of groups {tuple(sizes)}"
        return Spread(np.concatenate(deviations), freedom, scheme)

    @property
    def standard_error(self) -> float:
        return float(np.linalg.norm(self.deviations))

    def scaled(self, factor: float) -> "Spread":
        return dataclasses.replace(self, deviations=factor * self.deviations)

    def quantile(self, confidence: float) -> float:
        """How many standard errors an interval reaches to each side."""
        return float(special.stdtrit(self.degrees_of_freedom, 1 - tail(confidence)))
