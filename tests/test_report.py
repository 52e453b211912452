"""The web page about a study, a sweep or an optimum."""

import base64
import dataclasses
import functools
import itertools
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import diffho as dh
from diffho._core.plain import to_plain
from diffho.reports.optimum import before, new_positions
from diffho.reports.study import figures

from .cases import CUTOFF, approx, small_fan

MARKUP = '<script>alert("a")</script> & {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts += [text.strip()] * bool(text.strip())

    def after(self, start, count=1):
        index = next(i for i, text in enumerate(self.texts) if text.startswith(start))
        return self.texts[index + 1 : index + 1 + count]


@functools.cache
def doseless():
    return small_fan().replace({"measurement": dh.AffineNoise(1e-4, 2e-5)})


def test_a_studys_page_stands_alone_and_keeps_names_as_text(tmp_path):
    dh.report(doseless(), tmp_path / "page.html", title=MARKUP)
    page = Page(tmp_path / "page.html")
    assert MARKUP in page.texts and not page.tags & {"script", "link", "iframe"}
    pictures = [source for source in page.sources if not source.startswith("#")]
    assert [base64.b64decode(x.split(",")[1])[1:4] for x in pictures] == [b"PNG"] * 4
    assert float(page.after("efficiency")[0]) == approx(dh.efficiency(doseless()), 1e-3)
    assert page.after("status") == ["converged"]
    assert page.after("geometry.bin_size", 2) == ["0.93", "bin pitch at the detector [mm]"]
    assert any("Not shown" in text and "AffineNoise" in text for text in page.texts)
    assert any("no scatter" in text for text in page.texts)


@pytest.mark.slow
def test_a_sweeps_page_marks_lower_bounds_and_gives_the_best_point(tmp_path):
    result = dh.sweep(doseless(), {CUTOFF: [0.4, 0.8, 1.6]})
    result["converged"][0] = False
    dh.report(result.rename({CUTOFF: MARKUP}), tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert "script" not in page.tags and f"≥ {float(result['snr'][0]):.5g}" in page.texts
    assert float(page.after("status")[0]) == result[CUTOFF][int(result["snr"].argmax(...)[CUTOFF])]


@pytest.mark.slow
def test_an_optimums_page_gives_its_gain_at_new_positions(tmp_path):
    best, places = dh.optimize(doseless(), {CUTOFF: (0.2, 2)}), [(1.0, 2.0), (-3.0, 0.5)]
    dh.save(best, tmp_path / "best.json")
    dh.report(dh.load(tmp_path / "best.json"), tmp_path / "page.html", positions=places)
    page = Page(tmp_path / "page.html")
    old, new = (
        np.mean([dh.snr_squared(study.replace({"task.position": x})) for x in places])
        for study in (doseless(), best.study)
    )
    assert page.after("not seen", 3) == [f"{old:.4g}", f"{new:.4g}", f"{new / old - 1:+.2%}"]
    assert page.after(CUTOFF)[0] == "0.83"


@pytest.mark.transport
def test_a_page_gives_the_dose_in_mgy_and_images_in_hu(tmp_path):
    from .test_dose import breast

    dh.report(breast(), tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert float(page.after("CTDIvol")[0]) == approx(dh.ctdi(breast()), 1e-3)
    assert float(page.after("pixel noise")[0]) == approx(dh.pixel_noise(breast()), 1e-3)
    assert not any("Not shown" in text for text in page.texts)


def test_an_optimum_keeps_its_start_and_positions(tmp_path):
    objective = dh.mean_over(dh.efficiency, {"task.position[1]": [-2.5, 1.5]})
    held = [dh.FixedPhotons(1e7)]
    best = dh.optimize(
        small_fan(), {CUTOFF: (0.2, 2)}, objective=objective, constraints=held, max_steps=1
    )
    dh.save(best, tmp_path / "best.json")
    loaded = dh.load(tmp_path / "best.json")
    assert loaded.positions.tolist() == [[4.3, -2.5], [4.3, 1.5]]
    assert [before(loaded).get(x) for x in (CUTOFF, "measurement.photons")] == [0.83, 1e7]


def test_a_released_optimum_starts_at_its_first_trial():
    old = dh.load(Path(__file__).parent / "format1" / "optimum.json")
    path, trials = next(iter((old.runs or [old])[0].trials.items()))
    assert old.start is None and before(old).get(path) == approx(trials[0])


def test_new_positions_are_new_and_stay_in_the_tissue():
    seen = np.array([[14.0, 4.0]])
    found = new_positions([small_fan()], seen)
    assert len(np.unique(found, axis=0)) == 12 and np.all(np.hypot(*(found - seen).T) > 0)
    assert small_fan().task.background.contains((*found.T, 0.0)).all()


@pytest.mark.parametrize(
    "item, name, options, message",
    [
        (small_fan, "page.pdf", {}, r"must end in \.html"),
        (lambda: 3, "page.html", {}, "got int"),
        (small_fan, "page.html", {"positions": [(0, 0)]}, "report of an optimum"),
        (small_fan, "absent/page.html", {}, "does not exist"),
    ],
)
def test_bad_requests_are_refused_before_any_work(item, name, options, message, tmp_path):
    with pytest.raises((ValueError, OSError), match=message):
        dh.report(item(), tmp_path / name, **options)


def test_figures_attribute_internal_noise_to_the_observer():
    table, note = figures({"value": doseless().replace({"observer.internal_noise": 0.5})}).blocks
    assert table.rows[0][0].startswith("efficiency: the observer's SNR²")
    assert "internal_noise = 0.5" in note


@pytest.mark.parametrize("kind", ["optimum.json", "sweep.nc"])
def test_a_reloaded_result_shows_the_phantom_whose_ctdi_was_held(kind, tmp_path, monkeypatch):
    """Photon transport is replaced by one CTDIvol for each phantom, and there are no pictures."""
    doses = {"body": 5.0, "head": 10.0}
    monkeypatch.setattr("diffho.study.readings.ctdi", lambda study, phantom: doses[phantom])
    monkeypatch.setattr("diffho.study.readings.pixel_noise", lambda study: 1.0)
    monkeypatch.setattr(
        "diffho.reports.study.dose_figures",
        lambda study, phantom: {"ctdi_mgy": (doses[phantom], 0)},
    )
    for module in ("study", "optimum", "sweep"):
        monkeypatch.setattr(f"diffho.reports.{module}.picture", lambda *arguments: "")
    monkeypatch.setattr("diffho.reports.optimum.new_positions", lambda *arguments: [])
    beam = dh.Polyenergetic(mas=1.0, spectrum=dh.Spectrum([60.0], [1.0], calibration=1e6))
    study = small_fan().replace({"measurement": beam, "task.background.material": "water"})
    result = dh.load(Path(__file__).parent / "format2" / kind)
    if isinstance(result, dh.Optimum):
        result = dataclasses.replace(result, study=study, start={CUTOFF: 1.0}, phantom="head")
    else:
        result.attrs["adjust"] = json.dumps(to_plain(dh.FixedDose(ctdi=10.0, phantom="head")))
    dh.save(result, tmp_path / kind)
    dh.report(dh.load(tmp_path / kind), tmp_path / "page.html")
    texts = Page(tmp_path / "page.html").texts
    cells = {pair for pair in itertools.pairwise(texts) if pair[0].startswith("CTDIvol")}
    assert cells == {("CTDIvol, head phantom (mGy)", "10")}
