"""Programs that one process stores work in the next."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from diffho._core import disk_cache
from diffho._core.jax_internals import get_target_fingerprint

GRADIENT_SCRIPT = """
import sys
import jax
import diffho as dh
from diffho._core import programs
from tests.cases import CUTOFF, small_fan

if sys.argv[1] == "filled":
    programs.Program._lowered = None
study = small_fan()
print(jax.grad(lambda cutoff: dh.efficiency(study.replace({CUTOFF: cutoff})))(0.83))
print(jax.grad(dh.function_of(study, [CUTOFF]))({CUTOFF: 0.83})[CUTOFF])
"""
FINGERPRINT_SCRIPT = """
import jax
from diffho._core.jax_internals import get_target_fingerprint

print(get_target_fingerprint(jax.devices("cpu")[0]))
"""


def run_script(script, *arguments, **environment):
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


@pytest.mark.slow
@pytest.mark.newest
def test_a_second_process_computes_gradients_without_compiling(tmp_path):
    first, second = (
        [*map(float, run_script(GRADIENT_SCRIPT, state, DIFFHO_CACHE=str(tmp_path / "cache")))]
        for state in ("empty", "filled")
    )
    assert second == first
    assert first[0] != 0 and first[0] == pytest.approx(first[1])


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="uses x86 features")
def test_the_target_fingerprint_depends_on_processor_features():
    (limited,) = run_script(FINGERPRINT_SCRIPT, XLA_FLAGS="--xla_cpu_max_isa=SSE4_2")
    assert int(limited) != get_target_fingerprint(jax.devices("cpu")[0])


def test_the_cache_key_includes_the_target_fingerprint(monkeypatch):
    monkeypatch.setattr(disk_cache, "_installation", disk_cache._installation.__wrapped__)
    path = disk_cache.path_for("program")
    assert disk_cache.path_for("program") == path
    monkeypatch.setattr(disk_cache, "get_target_fingerprint", lambda device: 0)
    assert disk_cache.path_for("program") != path
