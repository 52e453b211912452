"""The full-size cone-beam preset beside a dense NumPy solve on the same rays."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

import diffho as dh

from .published import PublishedMethod
from .timing import cold_and_warm, once, print_table

CUTOFF = "reconstruction.filter.cutoff"


def preset_rows() -> Iterator[list[Any]]:
    study = dh.presets.breast_cone_beam()
    baseline, values = PublishedMethod(study, bins=None), []
    dense = once(lambda: values.append(baseline(1.0)))
    yield ["dense NumPy solve, value; data statistics not timed", "", dense, "", f"{values[0]:.7f}"]
    function = functools.cache(lambda: dh.function_of(study, [CUTOFF]))
    whole = jax.value_and_grad(dh.efficiency)
    jitted = jax.jit(whole)
    cases = {
        "value and gradient in the cutoff, `function_of`": lambda: function().value_and_grad(
            {CUTOFF: 1.0}
        ),
        "the same with the data statistics": lambda: jax.value_and_grad(
            lambda cutoff: dh.efficiency(study.replace({CUTOFF: cutoff}))
        )(1.0),
        "value alone, with the data statistics": lambda: (dh.efficiency(study),),
        "value and gradient in every leaf": lambda: whole(study),
        "the same under `jit`": lambda: jitted(study),
    }
    for name, run in cases.items():
        cold, seconds = cold_and_warm(run, 2)
        yield [name, cold, seconds, f"{dense / seconds:.1f}×", f"{run()[0]:.7f}"]


def main() -> None:
    print_table(
        ["breast_cone_beam", "first call (s)", "warm (s)", "faster", "efficiency"], preset_rows()
    )


if __name__ == "__main__":
    main()
