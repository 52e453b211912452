"""`optimize` does not report a start on a plateau as an optimum."""

import jax.numpy as jnp
import numpy as np
import pytest

import diffho as dh

from .cases import CUTOFF, approx, small_fan

ANGLE = "task.signal.angle"


@pytest.mark.parametrize(
    "start, bounds",
    [
        (1e8, (0.1, 1e9)),
        (1e8, (0.1, 1e8)),
        (1e4, (0.1, 1e5)),
        (1e20, (0.1, None)),
        (1e8, (0, None)),
    ],
)
def test_a_huge_starting_cutoff_reaches_the_optimum(start, bounds):
    expected = dh.optimize(small_fan(), {CUTOFF: (0.1, 2)})
    result = dh.optimize(small_fan().replace({CUTOFF: start}), {CUTOFF: bounds})
    assert result.status == "converged" and result.value == approx(expected.value, 1e-4)


def test_a_plateau_is_not_converged_when_no_steps_remain():
    result = dh.optimize(small_fan().replace({CUTOFF: 1e8}), {CUTOFF: (0.1, 1e9)}, max_steps=0)
    assert result.status == "ran out of steps" and result.parameters[CUTOFF] == approx(1e8)


def compute_two_plateaus(study):
    """A peak of 2 at a cutoff of 1, between plateaus of 0.5 and 1; times a parabola in angle."""
    x = jnp.log(study.get(CUTOFF))
    level = jnp.where(x < 0, 0.5, 1)
    return (level + (2 - level) * jnp.exp(-(x**2))) * (1 - (study.get(ANGLE) - 0.5) ** 2)


@pytest.mark.parametrize("start", [1e-15, 1e-5, 1e5, 1e15])
def test_one_path_leaves_its_plateau_while_another_has_a_slope(start):
    free = {CUTOFF: (1e-20, None), ANGLE: (0, 1)}
    result = dh.optimize(small_fan().replace({CUTOFF: start}), free, objective=compute_two_plateaus)
    assert result.status == "converged" and result.value == approx(2, 1e-4)


def test_a_start_at_a_minimum_is_not_converged():
    study = small_fan().replace({ANGLE: 0.0})
    result = dh.optimize(study, {ANGLE: (-2, 2)}, objective=lambda s: jnp.sin(s.get(ANGLE)) ** 2)
    assert abs(result.parameters[ANGLE]) == approx(np.pi / 2, 1e-3)


def test_a_path_without_effect_keeps_its_value():
    free = {CUTOFF: (0.1, None), ANGLE: (None, None)}
    result = dh.optimize(small_fan(), free, objective=lambda study: jnp.ones(()))
    assert result.status == "converged"
    assert [*result.parameters.values()] == approx([0.83, 0.2])
