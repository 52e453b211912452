"""What every study measures and hands back."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import diffho as dh


class Gain(NamedTuple):
    """Ratios of a design's mean SNR² to its baseline's.

    `improved` of the `count` held-out positions have a higher SNR² than with the baseline.
    """

    name: str
    training: float
    held_out: float
    improved: int
    count: int

    @staticmethod
    def of(name: str, baseline: "Scores", design: "Scores") -> "Gain":
        training, held_out = (
            float(new.mean() / old.mean()) for old, new in zip(baseline, design, strict=True)
        )
        improved = design.held_out > baseline.held_out
        return Gain(name, training, held_out, int(improved.sum()), improved.size)


class Scores(NamedTuple):
    """One design's SNR² at each position."""

    training: np.ndarray
    held_out: np.ndarray

    @staticmethod
    def of(study: dh.Study, training: np.ndarray, held_out: np.ndarray) -> "Scores":
        """Both sets of positions go in one ensemble, so that they share one compilation."""
        values = mean_snr_squared(np.concatenate([training, held_out])).values(study)
        return Scores(*np.split(np.asarray(values), [len(training)]))


def mean_snr_squared(positions: np.ndarray) -> Any:
    return dh.mean_over(dh.snr_squared, {"task.position": positions})


def positions_in_disc(center: Sequence[float], radius: float, count: int, seed: int) -> np.ndarray:
    """Random points in mm, one in each of `count` rings of equal area."""
    rng = np.random.default_rng(seed)
    radii = radius * np.sqrt((np.arange(count) + rng.random(count)) / count)
    angles = 2 * np.pi * (rng.permutation(count) + rng.random(count)) / count
    return np.asarray(center) + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)


def panels(count: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(4 * count, 3.6), layout="constrained")
    return figure, figure.subplots(1, count)


@dataclasses.dataclass(frozen=True)
class Report:
    """A study's gains, the optimisations behind them, other measured values, and its plot."""

    gains: list[Gain]
    optima: dict[str, dh.Optimum]
    values: dict[str, Any]
    figure: Figure

    def __str__(self) -> str:
        lines = ["| SNR² gain | training | held out | held-out positions improved |"]
        lines += ["|---|---|---|---|"]
        lines += [
            f"| {name} | {training - 1:+.2%} | {held_out - 1:+.2%} | {improved} of {count} |"
            for name, training, held_out, improved, count in self.gains
        ]
        lines += [""]
        lines += [
            f"{name}: {best.status} after {best.evaluations} evaluations"
            for name, best in self.optima.items()
        ]
        lines += [
            f"{name}: {np.round(np.asarray(value), 4).tolist()}"
            for name, value in self.values.items()
        ]
        return "\n".join(lines)

    def save(self, folder: Path, name: str) -> None:
        """Write the plot as study-NAME.png, and the numbers and designs as study-NAME.json."""
        folder.mkdir(parents=True, exist_ok=True)
        self.figure.savefig(folder / f"study-{name}.png", dpi=90)
        fields = ("status", "evaluations", "value", "parameters")
        record = {
            "gains": [gain._asdict() for gain in self.gains],
            "optima": {k: {f: getattr(v, f) for f in fields} for k, v in self.optima.items()},
            "values": self.values,
        }
        text = json.dumps(record, indent=1, default=lambda array: array.tolist())
        (folder / f"study-{name}.json").write_text(text + "\n")
