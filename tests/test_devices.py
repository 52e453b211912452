"""Results must not depend on the number of devices or processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import diffho as dh

from . import dense
from .cases import CUTOFF, approx, small_cone, small_fan

CUTOFFS = [0.5, 0.7, 0.9]


def expected():
    return [dense.figures(small_fan().replace({CUTOFF: cutoff}))[0] for cutoff in CUTOFFS]


def test_sweeps_and_ensembles_split_by_point():
    swept = dh.sweep(small_fan(), {CUTOFF: CUTOFFS}, devices="all")
    np.testing.assert_allclose(swept.efficiency, expected(), rtol=1e-7)
    mean = dh.mean_over(dh.snr_squared, {CUTOFF: CUTOFFS}, devices=jax.devices())
    function = dh.function_of(small_fan(), ["measurement.photons"], objective=mean)
    value, gradient = function.value_and_grad(function.start)
    assert value == approx(float((swept.snr**2).mean()))
    assert gradient["measurement.photons"] == approx(value / 3e7)


def test_a_volume_splits_by_views_that_do_not_divide_evenly():
    study = small_cone()

    def efficiency(cutoff):
        return dh.efficiency(study.replace({CUTOFF: cutoff}), devices="all")

    value, slope = jax.jit(jax.value_and_grad(efficiency))(0.91)
    at, ahead, behind = (
        dense.figures(study.replace({CUTOFF: 0.91 + h}))[0] for h in (0, 1e-6, -1e-6)
    )
    assert value == approx(at, rel=1e-7)
    assert slope == approx((ahead - behind) / 2e-6, rel=1e-4)


WORKER = """
import json, sys, jax
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
import diffho as dh
from tests.cases import CUTOFF, small_fan
swept = dh.sweep(small_fan(), {CUTOFF: [0.5, 0.7, 0.9]}, devices="all")
whole = dh.evaluate(small_fan().replace({CUTOFF: 0.5}), devices="all")
print(json.dumps([jax.device_count(), *swept.efficiency.values, float(whole.efficiency)]))
"""


@pytest.mark.slow
def test_two_processes_on_loopback():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, address, str(rank)],
            cwd=Path(__file__).parents[1],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for output in outputs:
        found = json.loads(output.splitlines()[-1])
        np.testing.assert_allclose(found, [2, *expected(), expected()[0]], rtol=1e-7)
