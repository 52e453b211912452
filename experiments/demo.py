"""The best Hann cutoff for both tasks of Sanchez, Sidky and Pan (2014), found by gradient."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import diffho as dh

CUTOFF = "reconstruction.filter.cutoff"
BOUNDS = (0.1, 2.0)
START = 1.6
TASKS = {"microcalcification": dh.presets.microcalcification, "Rayleigh": dh.presets.rayleigh}
QUARTERS = np.arange(4) / 4
ANYWHERE_IN_A_PIXEL = dh.mean_over(
    dh.efficiency, {"roi.offset[0]": QUARTERS, "roi.offset[1]": QUARTERS}
)
CASES = {
    "signal on a pixel's corner": dh.efficiency,
    "mean over 4 × 4 positions in a pixel": ANYWHERE_IN_A_PIXEL,
}


def draw(study: dh.Study, case: str, best: dh.Optimum, ax: Axes) -> None:
    efficiency = dh.function_of(study, {CUTOFF: BOUNDS}, objective=CASES[case])
    cutoffs = np.linspace(*BOUNDS, 39)
    # `optimize` has compiled this very function, with its gradient.
    curve = [efficiency.value_and_grad({CUTOFF: cutoff})[0] for cutoff in cutoffs]
    (line,) = ax.plot(cutoffs, curve, label=f"{case}: {float(best.parameters[CUTOFF]):.3f}")
    dh.plot.history(best, CUTOFF, ax=ax, color=line.get_color())
    ax.set(xlabel="Hann cutoff (Nyquist)", ylabel="Hotelling efficiency", ylim=(0, 1))
    ax.legend(loc="lower right", title="best cutoff", alignment="left")
    ax.label_outer()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("results"), help="folder for the plot")
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    figure.suptitle(f"Circles are the optimiser's steps from a cutoff of {START}", size="medium")
    panels = dict(zip(TASKS, figure.subplots(1, 2), strict=True))
    print("Maximising the Hotelling efficiency of fan-beam FBP over the Hann filter's cutoff.")
    for case, objective in CASES.items():
        print(f"\n{case:<38}  best cutoff  efficiency  evaluations", flush=True)
        for name, preset in TASKS.items():
            study = preset().replace({CUTOFF: START})
            best = dh.optimize(study, {CUTOFF: BOUNDS}, objective=objective)
            figures = f"{float(best.parameters[CUTOFF]):>11.4f}  {best.value:>10.4f}"
            print(f"  {name:<36}  {figures}  {best.evaluations:>11}  {best.status}", flush=True)
            draw(study, case, best, panels[name])
            panels[name].set_title(name)
    figure.savefig(output / "demo.png", dpi=100)
    print("\nPixels are wider than the calcification, so its place in one moves the optimum.")
    print(f"Saved {output / 'demo.png'}")


if __name__ == "__main__":
    main()
