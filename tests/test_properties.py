"""Laws that hold for any valid study. Only values vary, so that each shape compiles once."""

import equinox as eqx
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import diffho as dh

from .cases import CUTOFF, approx, small_cone, small_fan


def changes(ndim):
    def vectors(low, high):
        return st.tuples(*[st.floats(low, high)] * ndim)

    return st.fixed_dictionaries(
        {
            CUTOFF: st.floats(0.3, 3),
            "geometry.offset": st.floats(-3, 3),
            "geometry.source_to_detector": st.floats(230, 350),
            "measurement.photons": st.floats(1e8, 1e14),
            "task.position": vectors(-5, 5),
            "task.background.radii": vectors(3, 14),
            "task.background.attenuation": st.floats(0, 0.1),
            "task.signal.fwhm": vectors(0.4, 1.5),
            "task.signal.attenuation": st.floats(0.01, 0.3) | st.floats(-0.02, -0.01),
            "roi.pixel_size": vectors(0.4, 1.0),
            "roi.offset": vectors(-1, 1),
        }
    )


@pytest.mark.parametrize(
    "make, ndim", [(small_fan, 2), pytest.param(small_cone, 3, marks=pytest.mark.slow)]
)
def test_laws_of_the_hotelling_efficiency(make, ndim, tmp_path):
    base = make().replace({"measurement": dh.QuantumNoise(1e7), "headroom": 4})

    @settings(max_examples=25, phases=[Phase.generate])
    @given(changes(ndim))
    def check(values):
        small, large = (base.replace({"roi.size": size}).replace(values) for size in (3, 5))
        efficiency = dh.efficiency(small)
        # The white floor follows the ROI's mean variance, and so differs a little between them.
        assert 0 <= efficiency <= dh.efficiency(large) * (1 + 1e-6) <= 1
        brighter = small.replace({"measurement.photons": 37 * values["measurement.photons"]})
        assert dh.efficiency(brighter) == approx(efficiency, rel=1e-7)
        dh.save(small, tmp_path / "study.toml")
        loaded = dh.load(tmp_path / "study.toml")
        assert eqx.tree_equal(loaded, small) and dh.efficiency(loaded) == efficiency

    check()
