"""Everything that a reader is shown must run."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import diffho as dh
from experiments.studies.__main__ import NAMES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def run(*command, cwd=ROOT):
    environment = os.environ | {"DIFFHO_CACHE": "", "JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_page_parameter(page):
    transports = re.search(r"abdomen|photon_counting|ctdi", "".join(python_blocks(page)))
    marks = pytest.mark.transport if transports else pytest.mark.slow
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [*map(build_page_parameter, filter(python_blocks, PAGES))])
def test_the_manuals_examples(page, tmp_path):
    run(sys.executable, "-c", "\n".join(python_blocks(page)), cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)
def test_notebooks(notebook):
    assert "image/png" in notebook.read_text(encoding="utf-8"), "save it with its plots"
    code = (
        "import sys, nbclient, nbformat;"
        "nbclient.execute(nbformat.read(sys.argv[1], 4), cwd='.', kernel_name='python3')"
    )
    run(sys.executable, "-c", code, str(notebook))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command, plots", [("demo", 1), ("paper --quick", 10), ("studies --quick cone-angle", 1)]
)
def test_experiments(command, plots, tmp_path):
    run(sys.executable, "-m", *f"experiments.{command}".split(), "--output", str(tmp_path))
    assert len(list(tmp_path.rglob("*.png"))) >= plots


@pytest.mark.slow
def test_the_main_job_runs_from_a_wheel_without_extras(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", str(tmp_path), ".")
    run(sys.executable, "-m", "venv", str(tmp_path / "clean"))
    scripts = tmp_path / "clean" / "bin"
    run(str(scripts / "pip"), "install", *map(str, tmp_path.glob("*.whl")), cwd=tmp_path)
    best = json.loads(run(str(scripts / "diffho"), "optimize", "--json", cwd=tmp_path))
    assert best["value"] == pytest.approx(0.661190, abs=1e-6)
    python = (str(scripts / "python"), "-c")
    run(*python, "import diffho; diffho.presets.abdomen()", cwd=tmp_path)
    with pytest.raises(AssertionError, match=r"pip install .*\[spectra\]"):
        run(*python, "import diffho; diffho.TubeSpectrum(30, anode='Mo')", cwd=tmp_path)


def test_the_reference_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for module in (dh, dh.estimation, dh.io, dh.plot, dh.presets):
        assert [name for name in module.__all__ if not re.search(rf"[`.]{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_help_explains_every_field_as_a_study_file_does():
    assert "bin_size: bin pitch at the detector [mm]." in dh.ConeBeam.__doc__
    assert "offset: detector shift along a row, once or per view [bins]. Default: 0.0." in (
        dh.ConeBeam.__doc__
    )
    classes = [
        getattr(module, name) for module in (dh, dh.estimation, dh.io) for name in module.__all__
    ]
    missing = [
        f"{kind.__name__}.{field.name}"
        for kind in filter(dataclasses.is_dataclass, classes)
        for field in dataclasses.fields(kind)
        if field.repr and field.name[0] != "_" and f" {field.name}: " not in kind.__doc__
    ]
    assert missing == []


def test_every_design_study_has_a_notebook():
    text = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("notebooks/*.ipynb"))
    assert [name for name in NAMES if name.replace("-", "_") not in text] == []
