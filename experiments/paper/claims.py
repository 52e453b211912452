"""The numbers that bear on each claim of the paper's text."""

from collections.abc import Iterator

import pandas as pd

from .plan import CHANNEL_SCALE, NUM_CHANNELS, RAMP
from .tables import Tables

Finding = tuple[str, pd.DataFrame]


def _best(table: pd.DataFrame, groups: list[str]) -> pd.DataFrame:
    rows = table.loc[table.groupby(groups)["hotelling"].idxmax()]
    return rows.set_index(groups)[["cutoff", "hotelling"]]


def _hotelling(tables: Tables) -> Iterator[Finding]:
    sizes = tables.observers.pivot(index="cutoff", columns=["task", "position"], values="roi_size")
    yield "Figure 2: the rule's ROI size", sizes
    yield "Figure 3: the best width with the rule", _best(tables.observers, ["task", "position"])
    yield "Figure 3: and with a fixed ROI", _best(tables.fixed_roi, ["task", "views", "roi_size"])


def _approximations(tables: Tables) -> Iterator[Finding]:
    for number, along, held, value in (
        (4, "channels", "scale", CHANNEL_SCALE),
        (5, "scale", "channels", NUM_CHANNELS),
    ):
        rows = tables.channels[tables.channels[held] == value]
        values = rows.pivot(index="cutoff", columns=along, values="efficiency")
        shares = values.div(values.max(axis=1), axis=0)
        yield f"Figure {number}: efficiency over the best of its row", shares
    table = tables.observers.set_index(["task", "position", "cutoff"])
    others = table[["channelized", "fourier_nominal", "fourier_achieved"]]
    ratios = others.div(table["hotelling"], axis=0)
    yield "Figure 6: efficiency over the ROI Hotelling observer's", ratios
    best = others.fillna(0).groupby(["task", "position"]).idxmax().map(lambda index: index[-1])
    known = others.notna().groupby(["task", "position"]).any()
    yield "Figure 6: the width that each approximation chooses", best.where(known)


def _estimates(tables: Tables) -> Iterator[Finding]:
    table = tables.known_difference
    exact = table["cutoff"].map(tables.exact_efficiency())
    table = table.assign(
        ratio=table["efficiency"] / exact,
        covered=abs(table["efficiency"] - exact) <= 2 * table["error"],
    )
    summary = table.groupby(["noise", "images"]).agg(
        widths=("ratio", "size"),
        mean_ratio=("ratio", "mean"),
        spread_of_ratio=("ratio", "std"),
        within_two_errors=("covered", "sum"),
    )
    yield "Figures 7 and 8: estimate over exact value, across the widths", summary
    table = tables.train_and_test
    exact = table["cutoff"].map(tables.exact_snr_squared())
    table = table.assign(
        ratio=table["snr_squared"] / exact,
        separated=table["auc"] == 1,
        covered=exact.between(table["low"], table["high"]),
    )
    ratios = table.pivot(index="cutoff", columns=["method", "images"], values="ratio")
    yield "Figure 9: estimate over exact value", ratios.sort_index(axis=1)
    groups = table.set_index("cutoff").groupby(["method", "images"])
    summary = groups.agg(
        widths=("ratio", "size"),
        auc_of_1=("separated", "sum"),
        best_cutoff=("snr_squared", "idxmax"),
        intervals=("low", "count"),
        holding_exact=("covered", "sum"),
    )
    yield "Figures 9 and 10: counts of widths", summary


def report(tables: Tables) -> str:
    def number(value: float) -> str:
        return "ramp" if value == RAMP else f"{value:.3f}"

    sections = []
    for title, table in (*_hotelling(tables), *_approximations(tables), *_estimates(tables)):
        if "cutoff" in table.index.names:
            table = table.rename(index=number, level="cutoff")
        sections.append(f"{title}\n{table.to_string(float_format=number, na_rep='-')}\n")
    return "\n".join(sections)
