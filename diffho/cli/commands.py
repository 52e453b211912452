"""The commands that work on a study."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import diffho as dh

from .arguments import assignments, axes_of, item_from, parse_bounds, parse_values, study_from
from .console import (
    INTERRUPTED,
    NOT_CONVERGED,
    check_plot,
    errors,
    output,
    print_json,
    print_table,
    save_plot,
)

if TYPE_CHECKING:
    import xarray as xr

PRESET, CUTOFF = "microcalcification", "reconstruction.filter.cutoff"
# A longer sweep prints only its first and last rows.
MOST_ROWS = 200
# Optimising a small study's code takes as long as about this many evaluations without that.
FEW_RUNS = 200
# About the most evaluations that a search in a few parameters takes from one start.
RUNS_PER_START = 50


def _paths(flag: str, form: str, help: str) -> Any:
    return typer.Option(flag, metavar=f"PATH={form}", help=f"{help} May be repeated.")


def _file(help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar="FILE", help=help)


Source = Annotated[
    str,
    typer.Argument(
        metavar="[STUDY]",
        help="A study file, a saved result, or a preset: microcalcification, rayleigh, "
        "breast_spectral, breast_cone_beam, breast_mass, abdomen, tomosynthesis_narrow, "
        "tomosynthesis_wide, photon_counting.",
    ),
]
Settings = Annotated[list[str] | None, _paths("--set", "VALUE", "Change the study first.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Plot = Annotated[Path | None, _file("Save a plot (.png, .pdf, .svg).", "--plot")]
SweepOutput = Annotated[
    Path | None, _file("Save as .nc or .csv. A killed run then resumes.", "--output", "-o")
]
Positions = Annotated[str | None, typer.Option(help="Positions in mm: a,b,c or start:stop:count.")]
KeepDose = Annotated[bool, typer.Option("--fixed-dose", help="Keep the start's absorbed energy.")]
Ctdi = Annotated[float | None, typer.Option(help="Hold CTDIvol at this, in mGy.")]
Glandular = Annotated[float | None, typer.Option(help="Hold the glandular dose at this, in mGy.")]
Energy = Annotated[float | None, typer.Option(help="Hold the absorbed energy at this, in mJ.")]
MaxMas = Annotated[float | None, typer.Option(help="The most that the tube can give.")]
Phantom = Annotated[str, typer.Option(help="The phantom for CTDIvol: body or head.")]


def _fixed_dose(is_kept: bool, phantom: str, **limits: Any) -> "dh.FixedDose | None":
    if is_kept or any(limit is not None for limit in limits.values()):
        return dh.FixedDose(phantom=phantom, **limits)
    return None


def _check_files(kind: str, saved: Path | None, plot: Path | None) -> None:
    from ..io.storage import extension_for

    if saved is not None:
        extension_for(kind, saved)
    check_plot(plot)


def _expect_runs(count: int) -> None:
    from .._core.programs import few_runs

    few_runs.set(count <= FEW_RUNS)


def init(
    source: Source = PRESET,
    settings: Settings = None,
    saved: Annotated[Path | None, _file("Save it (.toml) instead.", "--output", "-o")] = None,
) -> None:
    """Print a commented study file to start from."""
    _check_files("Study", saved, None)
    study = study_from(source, settings)
    if saved is None:
        typer.echo(dh.io.to_toml(study).encode(), nl=False)
    else:
        dh.save(study, saved)


def evaluate(
    source: Source = PRESET, settings: Settings = None, as_json: AsJson = False, plot: Plot = None
) -> None:
    """Print a study's efficiency, SNR and AUC."""
    import numpy as np

    from ..io.results import evaluation_record

    check_plot(plot)
    study = study_from(source, settings)
    _expect_runs(1)
    result = dh.evaluate(study)
    record = evaluation_record(result)
    if as_json:
        print_json(record)
    else:
        print_table(
            ("figure", "value"),
            [(k, np.asarray(x).item()) for k, x in record.items() if x is not None],
        )
    if not result.converged:
        errors.print(f"Not converged in {result.iterations} iterations: these are lower bounds.")
    if plot is not None:
        panels = (dh.plot.signal, dh.plot.covariance, dh.plot.template)
        save_plot(plot, *(functools.partial(panel, study) for panel in panels))
    if not result.converged:
        raise typer.Exit(NOT_CONVERGED)


def _run_sweep(
    run: Callable[..., "xr.Dataset"],
    draw: str,
    axes: Mapping[str, Sized],
    saved: Path | None,
    as_json: bool,
    plot: Path | None,
) -> None:
    from ..io.results import sweep_record

    _check_files("Dataset", saved, plot)
    if plot is not None and len(axes) > 2:
        raise ValueError("--plot shows one or two axes.")
    _expect_runs(math.prod(map(len, axes.values())))
    checkpoint = None if saved is None else saved.with_name(f"{saved.name}.partial")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = run(checkpoint=checkpoint)
    # Neither a full disk nor a closed pipe may cost the other copy of the result.
    try:
        if as_json:
            print_json(sweep_record(result))
        else:
            _print_sweep(result)
        for warning in caught:
            errors.print(str(warning.message), soft_wrap=True)
        if missed := int((~result["converged"] & result["efficiency"].notnull()).sum()):
            errors.print(f"{missed} points did not converge: their figures are lower bounds.")
    finally:
        if saved is not None and checkpoint is not None:
            dh.save(result, saved)
            checkpoint.unlink(missing_ok=True)
    if plot is not None:
        save_plot(plot, functools.partial(getattr(dh.plot, draw), result))
    if not result["converged"].all():
        raise typer.Exit(NOT_CONVERGED)


def _print_sweep(result: "xr.Dataset") -> None:
    table = result.to_dataframe(result["efficiency"].dims).reset_index()
    long = len(table) > MOST_ROWS
    shown = table.iloc[[*range(10), *range(-10, 0)]] if long else table
    print_table(list(table.columns), shown.itertuples(index=False))
    if long:
        output.print(f"20 of {len(table):,} points; --output and --json give them all.")


def sweep(
    source: Source = PRESET,
    over: Annotated[
        list[str] | None,
        _paths("--over", "VALUES", "a,b,c or start:stop:count; by default, cutoffs to 2."),
    ] = None,
    settings: Settings = None,
    roi_rule: Annotated[
        bool, typer.Option("--roi-rule", help="Size the ROI at each point.")
    ] = False,
    fixed_dose: KeepDose = False,
    ctdi: Ctdi = None,
    glandular: Glandular = None,
    energy: Energy = None,
    max_mas: MaxMas = None,
    phantom: Phantom = "body",
    saved: SweepOutput = None,
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Evaluate a study at every combination of some values."""
    from .._core.paths import refuse_hidden

    study = study_from(source, settings)
    axes = axes_of(study, over or [f"{CUTOFF}=0.125:2:16"])
    refuse_hidden(assignments(settings), axes)
    limits = {"ctdi": ctdi, "glandular": glandular, "energy": energy, "max_mas": max_mas}
    if (held := _fixed_dose(fixed_dose, phantom, **limits)) and roi_rule:
        raise ValueError("A sweep takes --roi-rule or a fixed dose, and not both.")
    run = functools.partial(dh.sweep, study, axes, adjust=dh.with_roi_rule if roi_rule else held)
    _run_sweep(run, "sweep", axes, saved, as_json, plot)


def efficiency_map(
    source: Source = PRESET,
    x: Positions = None,
    y: Positions = None,
    z: Positions = None,
    settings: Settings = None,
    saved: SweepOutput = None,
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Evaluate a study over a line, plane or block of signal positions."""
    places = {name: parse_values(text) for name, text in {"x": x, "y": y, "z": z}.items() if text}
    run = functools.partial(dh.efficiency_map, study_from(source, settings), **places)
    _run_sweep(run, "efficiency_map", places, saved, as_json, plot)


def optimize(
    source: Source = PRESET,
    free: Annotated[
        list[str] | None,
        _paths("--free", "LOW:HIGH", "A parameter to vary; by default, the cutoff in 0.1:2."),
    ] = None,
    settings: Settings = None,
    mean_over: Annotated[
        list[str] | None, _paths("--mean-over", "VALUES", "Average over these values.")
    ] = None,
    worst_over: Annotated[
        list[str] | None, _paths("--worst-over", "VALUES", "Take the worst of these values.")
    ] = None,
    fixed_dose: KeepDose = False,
    ctdi: Ctdi = None,
    glandular: Glandular = None,
    energy: Energy = None,
    max_mas: MaxMas = None,
    phantom: Phantom = "body",
    starts: Annotated[int, typer.Option(help="Runs, from starts spread over the bounds.")] = 1,
    max_steps: Annotated[int, typer.Option(help="Steps for each run.")] = 500,
    saved: Annotated[
        Path | None, _file("Save the optimum (.json) or its study (.toml).", "--output", "-o")
    ] = None,
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Maximise the image's SNR² over the starting data's: the efficiency, for a fixed scan."""
    from ..design.functions import keeps_scan
    from ..io.results import optimum_record

    _check_files("Optimum", saved, plot)
    study = study_from(source, settings)
    bounds = {p: parse_bounds(text) for p, text in assignments(free or [f"{CUTOFF}=0.1:2"]).items()}
    objective: Any = None
    if mean_over or worst_over:
        # Efficiency could be raised by spoiling the data, if the scan is free.
        objective = dh.efficiency if keeps_scan(bounds) else dh.snr_squared
    for combine, texts in ((dh.mean_over, mean_over), (dh.worst_over, worst_over)):
        if texts:
            objective = combine(objective, axes_of(study, texts))
    _expect_runs(RUNS_PER_START * starts * len(bounds))
    limits = {"ctdi": ctdi, "glandular": glandular, "energy": energy, "max_mas": max_mas}
    constraints = [held] if (held := _fixed_dose(fixed_dose, phantom, **limits)) else []

    def show(best: "dh.Optimum") -> None:
        try:
            if as_json:
                print_json(optimum_record(best) | best.readings.values)
            else:
                output.print(repr(best), soft_wrap=True)
        finally:
            if saved is not None:
                dh.save(best, saved)
        if plot is not None:
            save_plot(plot, functools.partial(dh.plot.history, best))

    try:
        best = dh.optimize(
            study,
            bounds,
            objective=objective,
            constraints=constraints,
            starts=starts,
            max_steps=max_steps,
        )
    except dh.OptimizationError as error:
        if error.best is not None:
            show(error.best)
        raise
    show(best)
    if not best.converged:
        raise typer.Exit(INTERRUPTED if best.status == "interrupted" else NOT_CONVERGED)


def sensitivity(
    source: Source = PRESET, settings: Settings = None, as_json: AsJson = False
) -> None:
    """Print how much the efficiency depends on each parameter."""
    _expect_runs(1)
    table = dh.sensitivity(study_from(source, settings))
    if as_json:
        print_json({"sensitivity": table.to_dict("index")})
    else:
        print_table(["path", *table.columns], table.itertuples())


def report(
    source: Source = PRESET,
    settings: Settings = None,
    saved: Annotated[Path, _file("The page to write (.html).", "--output", "-o")] = Path(
        "report.html"
    ),
    title: Annotated[str | None, typer.Option(help="By default, the study's name.")] = None,
    positions: Annotated[
        str | None, typer.Option(help="Where to check an optimum, in mm: [x,y],[x,y],…")
    ] = None,
) -> None:
    """Write one web page about a study, a saved sweep or a saved optimum."""
    item = item_from(source)
    if settings and not isinstance(item, dh.Study):
        raise ValueError("--set cannot change a result. Make a study of it with `diffho init`.")
    _expect_runs(1)
    dh.report(
        study_from(source, settings) if settings else item,
        saved,
        title=title or Path(source).name,
        positions=parse_values(positions) if positions else None,
    )
    output.print(f"Wrote {saved}", soft_wrap=True)
