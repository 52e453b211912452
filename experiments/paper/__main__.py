"""Redraw Figures 1 to 10 of Sanchez, Sidky and Pan (2014), and print the numbers behind them."""

import argparse
import dataclasses
from pathlib import Path

from .claims import report
from .figures import FIGURES
from .plan import QUICK, Plan
from .tables import Tables


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.paper", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    parser.add_argument("--output", type=Path, default=Path("results"), help="folder to write in")
    parser.add_argument(
        "--position",
        type=int,
        choices=Plan.positions,
        default=Plan.position,
        help="the signal's x and y in mm, in the figures that show one position",
    )
    parser.add_argument("--reuse", action="store_true", help="keep the tables of an earlier run")
    arguments = parser.parse_args()

    position = arguments.position
    plan = dataclasses.replace(QUICK, positions=(position,)) if arguments.quick else Plan()
    folder = arguments.output / f"paper-{position}mm{'-quick' if arguments.quick else ''}"
    folder.mkdir(parents=True, exist_ok=True)
    plan = dataclasses.replace(plan, position=position)
    tables = Tables.measure(plan, folder, reuse=arguments.reuse)
    text = report(tables)
    (folder / "claims.txt").write_text(text, encoding="utf-8")
    print(f"\n{text}", flush=True)
    for number, draw in enumerate(FIGURES, 1):
        draw(tables).savefig(folder / f"paper-{number:02}.png", dpi=75)
    print(f"Saved the figures, the tables and these numbers in {folder}")


if __name__ == "__main__":
    main()
