import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import diffho as dh
from diffho.cli import main
from diffho.cli.arguments import parse_value

from . import dense
from .cases import CUTOFF, approx, small_fan


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs the command in a folder that holds small.toml; gives its code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DIFFHO_CACHE", "")
    dh.save(small_fan(), "small.toml")

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["diffho", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def test_init_prints_a_file_that_commands_take(run):
    code, text, _ = run("init small.toml --set", f"{CUTOFF}=.5")
    assert code == 0 and "# bin pitch at the detector [mm]" in text
    Path("new.toml").write_text(text, encoding="utf-8")
    code, text, _ = run("evaluate new.toml --json --set task.position=(1,2)")
    expected = dense.figures(small_fan().replace({CUTOFF: 0.5, "task.position": (1, 2)}))
    assert code == 0 and json.loads(text)["efficiency"] == approx(expected[0])


def test_parts_can_be_set_by_name(run):
    _, text, _ = run(f"init --set {CUTOFF}=0.6 --set reconstruction.filter=Hamming")
    assert 'type = "Hamming"\ncutoff = 0.6' in text


def test_sweep_map_and_optimize_save_and_plot(run):
    code, text, _ = run(f"sweep small.toml --over {CUTOFF}=0.5:1:3 -o s.nc --plot s.png --json")
    assert code == 0 and json.loads(text)["efficiency"] == list(dh.load("s.nc").efficiency.values)
    code, text, _ = run("map s.nc --x=-5,0,5 --y 1,2 -o m.csv --plot m.svg")
    assert (
        code == 0 and len(text.splitlines()) == 8 == len(Path("m.csv").read_text().splitlines()) + 1
    )
    code, text, _ = run(f"optimize small.toml --free {CUTOFF}=0.1:3 -o best.json --plot o.pdf")
    assert code == 0 and f"{dh.load('best.json').value:.6g}, converged" in text
    assert sorted(os.listdir()) == [
        "best.json",
        "m.csv",
        "m.svg",
        "o.pdf",
        "s.nc",
        "s.png",
        "small.toml",
    ]


def test_an_unconverged_result_has_its_own_names_and_exit_code(run):
    code, text, note = run("evaluate small.toml --json --set observer.max_iterations=1")
    record = json.loads(text)
    assert code == 3 and "lower bounds" in note and record["efficiency"] is None
    assert 0 < record["efficiency_lower_bound"] < dense.figures(small_fan())[0]
    assert run("optimize small.toml --max-steps 0")[0] == 3


@pytest.mark.parametrize(
    "line, message",
    [
        ("evaluate raleigh", "Did you mean 'rayleigh'"),
        ("evaluate missing.toml", "missing.toml"),
        ("evaluate --set roi.pixelsize=1", "Did you mean 'roi.pixel_size'"),
        ("evaluate --set roi.offset=0,5", "decimal point"),
        ("evaluate --set roi.size", "path=value"),
        ("evaluate --set [red]=1", "[red]"),
        ("evaluate --plot nowhere/a.png", "does not exist"),
        ("sweep --over roi.size=1:2", "start:stop:count"),
        ("sweep -o a.xlsx", ".nc or .csv"),
        ("optimize --free roi.size=4:20", "sweep"),
        ("optimize --free roi.pixel_size=1", "low:high"),
        ("map", "x, y or z"),
    ],
)
def test_mistakes_get_one_line_on_stderr(run, line, message):
    code, text, error = run(line)
    assert (code, text, error.count("\n")) == (2, "", 1) and message in error


def test_observe_crops_round_the_centre_given(run):
    rng = np.random.default_rng(0)
    present, absent = rng.normal(size=(2, 40, 20, 24))
    present[:, 7:10, 14:17] += 1
    np.save("with signal.npy", present)
    np.save("without.npy", absent)
    common = ("--absent", "without.npy", "--present", "with signal.npy")
    _, text, _ = run(
        "observe --center 15.2 8 --size 9 --fwhm 3 --count 2 --step 2 --json --plot r.png", *common
    )
    crops = [stack[::2, 4:13, 11:20] for stack in (present, absent)]
    expected = dh.estimation.unknown_means(
        *crops, channels=dh.LaguerreGauss(2, 3), pixel_size=1, center=(4.2, 4)
    )
    assert json.loads(text)["snr_interval"] == approx(expected.snr_interval)
    _, in_mm, _ = run(
        "observe --spacing 0.5 --center-mm 1.85 -0.75 --size 9 --fwhm-mm 1.5 --count 2 --step 2",
        "--json",
        *common,
    )
    assert json.loads(in_mm)["snr"] == approx(expected.snr)
    code, _, error = run("observe --channels none", *common)
    assert code == 2 and "images" in error


@pytest.mark.parametrize(
    "center, method, expected",
    [
        ("160 94", "holdout", (0.84, 1.698530)),
        ("160 94", "resubstitution", (0.91, 1.850735)),
        ("95 160", "holdout", (0.80, 1.309201)),
        ("95 160", "resubstitution", (0.99, 2.979127)),
    ],
)
def test_observe_matches_the_fda_low_contrast_toolbox(run, external_data, center, method, expected):
    line = f"observe --center {center} --size 21 --count 3 --fwhm 9.39437 --method {method} --json"
    folder = external_data / "lcd_ct"
    record = json.loads(
        run(line, "--present", folder / "signal_present", "--absent", folder / "signal_absent")[1]
    )
    assert (record["auc"], record["snr"]) == approx(expected, abs=1e-5)


def test_help_does_not_import_jax():
    code = (
        "import atexit, sys; sys.argv = ['diffho', 'optimize', '--help'];"
        "atexit.register(lambda: print('jax' in sys.modules));"
        "from diffho.cli import main; main()"
    )
    text = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "--free" in text and text.endswith("False\n")


def test_observe_refuses_a_place_that_the_two_sets_put_at_different_pixels(run):
    sitk = pytest.importorskip("SimpleITK")
    for name, x in (("present", -8.0), ("absent", -5.0)):
        image = sitk.GetImageFromArray(np.random.default_rng(0).normal(size=(9, 16, 16)))
        image.SetOrigin((x, -8.0, 0.0))
        sitk.WriteImage(image, f"{name}.mha")
    code, _, error = run("observe --present present.mha --absent absent.mha --center-mm 0 0")
    assert code == 2 and "different origins" in error


def test_a_redirected_table_is_not_folded(run):
    over = (f"--over={path}=0.75,1" for path in (CUTOFF, "roi.offset[0]", "task.signal.angle"))
    _, text, _ = run("sweep small.toml", *over)
    header, _, *rows = text.splitlines()
    assert CUTOFF in header and [len(row.split()) for row in rows] == [len(header.split())] * 8


def test_brackets_in_quotes_stay_as_they_are():
    assert parse_value('{name="Ca5(PO4)3OH", at=(.5, 2.)}') == {
        "name": "Ca5(PO4)3OH",
        "at": [0.5, 2],
    }


def test_init_saves_what_it_would_print(run):
    assert run("init small.toml -o new.toml") == (0, "", "")
    assert Path("new.toml").read_text(encoding="utf-8") == run("init small.toml")[1]


@pytest.mark.parametrize(
    "line",
    [
        "init -o out.toml",
        "optimize -o out.json",
        "optimize --plot out.png",
        "sweep -o out.nc",
        "map --x 0 -o out.csv",
        "evaluate --plot out.png",
        "observe --present a.npy --absent b.npy --plot out.png",
    ],
)
def test_a_folder_that_cannot_be_written_is_refused_before_the_work(run, monkeypatch, line):
    def refuse(path, *_):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    for work in (dh.optimize, dh.sweep, dh.efficiency_map, dh.evaluate):
        monkeypatch.setattr(dh, work.__name__, lambda *_, **__: pytest.fail("the work began"))
    monkeypatch.setattr(os, "mkdir", refuse)
    assert run(line) == (2, "", f"Error: Cannot write {line.split()[-1]}: Permission denied.\n")


def test_the_result_is_saved_if_printing_fails(run, monkeypatch):
    def fail(record):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("diffho.cli.commands.print_json", fail)
    assert run(f"sweep small.toml --over {CUTOFF}=0.5:1:3 --json -o out.nc")[0] == 2
    assert dh.load("out.nc").efficiency.shape == (3,)


def test_a_read_only_file_is_not_replaced(run, monkeypatch):
    before = Path("small.toml").read_bytes()
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert run("init -o small.toml") == (
        2,
        "",
        "Error: Cannot write small.toml: it is read-only.\n",
    )
    assert Path("small.toml").read_bytes() == before


@pytest.mark.parametrize(
    "line, figure",
    [
        (f"optimize small.toml --free {CUTOFF}=0.1:3 --json -o out.json", "value"),
        (f"sweep small.toml --over {CUTOFF}=0.5:1:3 --json -o out.nc", "efficiency"),
        ("evaluate small.toml --json --plot out.png", "efficiency"),
    ],
)
def test_the_result_is_printed_if_saving_fails(run, monkeypatch, line, figure):
    name, replace = line.split()[-1], os.replace

    def fill_disk(source, target):
        if Path(target).name == name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), source)
        replace(source, target)

    expected = json.loads(run(line)[1])[figure]
    Path(name).write_text("old")
    monkeypatch.setattr(os, "replace", fill_disk)
    code, text, error = run(line)
    assert (code, error) == (2, f"Error: Cannot write {name}: No space left on device.\n")
    assert json.loads(text)[figure] == expected and Path(name).read_text() == "old"
    assert not list(Path().glob(".diffho-*"))


@pytest.mark.transport
def test_dose_commands(run):
    from .test_dose import ALUMINIUM, breast

    dh.save(breast(), "breast.toml")
    code, text, _ = run("least-dose breast.toml --auc 0.999 -o least.toml --json")
    found = json.loads(text)
    assert code == 0 and found["mas"] == approx(dh.load("least.toml").measurement.mas)
    assert found["glandular_dose_mgy"] == approx(dh.glandular_dose(dh.load("least.toml")))
    code, text, _ = run("dose least.toml --plot dose.png")
    assert code == 0 and f"{found['ctdi_mgy']:.6g}" in text and Path("dose.png").exists()
    code, text, _ = run(f"optimize breast.toml --free {ALUMINIUM}=1:9 --glandular 2 --max-mas 900")
    assert code == 0 and "glandular dose 2 mGy" in text
    assert "pixel_noise_hu" in run("evaluate breast.toml")[1]
    code, _, error = run("sweep breast.toml --ctdi 1 --energy 1")
    assert code == 2 and "one measure of dose" in error


@pytest.mark.slow
def test_report_writes_a_page_named_for_its_file(run):
    Path("small.toml").rename("a<b>.toml")
    code, text, _ = run(
        "report a<b>.toml -o out.html --set",
        'measurement={type="AffineNoise", alpha=1e-4, beta=2e-5}',
    )
    assert code == 0 and "out.html" in text
    assert "<h1>a&lt;b&gt;.toml</h1>" in Path("out.html").read_text(encoding="utf-8")
