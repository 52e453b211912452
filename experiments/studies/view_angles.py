"""Which twenty view angles suit a task?"""

from typing import Any

import numpy as np

import diffho as dh

from .report import Gain, Report, Scores, mean_snr_squared, panels, positions_in_disc

ANGLES, VIEWS = "geometry.angles", 20
EVEN = 2 * np.pi * np.arange(VIEWS) / VIEWS
# Each view may move a quarter turn either way, so it can reach any direction or its opposite.
FREE = {ANGLES: (EVEN - np.pi / 2, EVEN + np.pi / 2)}
TASKS = {"pair or bar": dh.presets.rayleigh, "calcification": dh.presets.microcalcification}
# The centre and radius, in mm, of the region in which the signal may lie.
TARGET = ((20.0, 20.0), 10.0)
TRAINING = positions_in_disc(*TARGET, 6, seed=0)


def start(task: str = "pair or bar") -> dh.Study:
    """A preset with twenty even views. The breast is round, so no angle changes the dose."""
    changes = {ANGLES: EVEN, "reconstruction.redundancy": "full", "roi.size": 10}
    return TASKS[task]().replace(changes)


def objective() -> Any:
    """The mean SNR² over six places within 10 mm of the presets' position."""
    return mean_snr_squared(TRAINING)


def run(quick: bool = False) -> Report:
    figure, (views, ratios) = panels(2)
    gains, optima, values = [], {}, {}
    for number, task in enumerate(list(TASKS)[: 1 if quick else None]):
        study, held_out = start(task), positions_in_disc(*TARGET, 24 if quick else 60, seed=1)
        best = optima[task] = dh.optimize(
            study,
            FREE,
            objective=objective(),
            starts=2 if quick else 3,
            max_steps=6 if quick else 25,
            progress=False,
        )
        even, chosen = (Scores.of(one, TRAINING, held_out) for one in (study, best.study))
        gains.append(Gain.of(f"{task}: chosen over even angles", even, chosen))
        ends = np.array([one.value for one in best.runs]) / even.training.mean()
        values[f"{task}: training ratio from each start"] = ends

        color, angles, radius = f"C{number}", best.parameters[ANGLES], 1.2 + 0.2 * number
        views.plot(radius * np.sin(angles), radius * np.cos(angles), "o", alpha=0.5, label=task)
        for side, (old, new) in enumerate(zip(even, chosen, strict=True)):
            places = 2 * number + side + np.linspace(-0.25, 0.25, len(old))
            ratios.plot(places, new / old, ".", color=color)
    views.plot(np.sin(EVEN), np.cos(EVEN), ".", color="0.5", label="even")
    views.set(aspect="equal", xticks=[], yticks=[], xlabel="x", ylabel="y", title="sources")
    views.legend(loc="center", fontsize="small")
    ratios.axhline(1, color="0.5", linestyle="--")
    ratios.set_xticks(range(2 * len(gains)), ["training", "held out"] * len(gains))
    ratios.set(ylabel="SNR² at each position, chosen ÷ even")
    return Report(gains, optima, values, figure)
