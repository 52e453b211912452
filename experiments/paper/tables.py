"""Every measurement, kept as a CSV file."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Self

import pandas as pd

import diffho as dh

from . import exact, sampled
from .plan import Plan


@dataclasses.dataclass(frozen=True)
class Tables:
    plan: Plan
    observers: pd.DataFrame
    channels: pd.DataFrame
    fixed_roi: pd.DataFrame
    known_difference: pd.DataFrame
    train_and_test: pd.DataFrame

    @classmethod
    def measure(cls, plan: Plan, folder: Path, *, reuse: bool) -> Self:
        """With `reuse`, a table that is already in `folder` is read and not measured again."""

        def table(measurement: Callable[[Plan], pd.DataFrame]) -> pd.DataFrame:
            file = folder / f"{measurement.__name__}.csv"
            if not (reuse and file.exists()):
                print(f"Measuring {file}", flush=True)
                measurement(plan).to_csv(file, index=False)
            return pd.read_csv(file)

        measurements = (exact.observers, exact.channels, exact.fixed_roi)
        return cls(
            plan, *map(table, (*measurements, sampled.known_difference, sampled.train_and_test))
        )

    def exact_efficiency(self) -> pd.Series:
        """What the sampled estimates aim at, by cutoff."""
        rows = self.observers.set_index(["task", "position", "cutoff"]).sort_index()
        return rows["hotelling"].loc["microcalcification", self.plan.position]

    def exact_snr_squared(self) -> pd.Series:
        data_snr = float(dh.data_snr(self.plan.study("microcalcification", 1.0)))
        return self.exact_efficiency() * data_snr**2
