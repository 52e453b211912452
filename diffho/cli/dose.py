"""The commands about dose."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

import diffho as dh

from .arguments import axes_of, study_from
from .commands import AsJson, Phantom, Plot, Settings, Source, _check_files, _file, _paths
from .console import check_plot, print_json, print_table, save_plot

PRESET = "abdomen"


def _print_doses(study: "dh.Study", phantom: str, as_json: bool, first: dict[str, Any]) -> None:
    from ..study.readings import dose_figures

    figures = dose_figures(study, phantom)
    values = first | {name: value for name, (value, _) in figures.items()}
    errors = {name: error for name, (_, error) in figures.items() if error is not None}
    if as_json:
        print_json(values | {"standard_errors": errors})
    else:
        rows = [(k, x, f"{errors[k]:.2g}" if k in errors else "") for k, x in values.items()]
        print_table(("figure", "value", "standard error"), rows)


def dose(
    source: Source = PRESET,
    settings: Settings = None,
    phantom: Phantom = "body",
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Print a study's absorbed energy, air kerma, and CTDIvol or glandular dose."""
    check_plot(plot)
    study = study_from(source, settings)
    _print_doses(study, phantom, as_json, {})
    if plot is not None:
        save_plot(plot, functools.partial(dh.plot.dose, study))


def least_dose(
    source: Source = PRESET,
    auc: Annotated[float, typer.Option(help="The area under the ROC curve to reach.")] = 0.9,
    settings: Settings = None,
    worst_over: Annotated[
        list[str] | None, _paths("--worst-over", "VALUES", "Reach it at all of these values.")
    ] = None,
    max_mas: Annotated[float | None, typer.Option(help="The most that the tube can give.")] = None,
    phantom: Phantom = "body",
    saved: Annotated[Path | None, _file("Save that study (.toml).", "--output", "-o")] = None,
    as_json: AsJson = False,
) -> None:
    """Print the least dose at which a study reaches an AUC."""
    _check_files("Study", saved, None)
    study = study_from(source, settings)
    objective = dh.worst_over(dh.snr, axes_of(study, worst_over)) if worst_over else dh.snr
    least = dh.least_dose(study, auc, objective=objective, max_mas=max_mas)
    try:
        _print_doses(least, phantom, as_json, {"auc": auc})
    finally:
        if saved is not None:
            dh.save(least, saved)
