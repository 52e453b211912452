import os
import tempfile
import time

# Two CPU devices, so that the sharded paths run in every test process.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("MPLBACKEND", "Agg")

from importlib.metadata import version  # noqa: E402
from pathlib import Path  # noqa: E402

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile",
        action="store_true",
        help="skip XLA's machine-code optimisation, which takes most of the tests' time",
    )
    parser.addoption(
        "--legacy-emitters",
        action="store_true",
        help="optimise, but with XLA's older code generator, which compiles in 2/3 of the time",
    )
    parser.addoption(
        "--deadline", type=float, help="skip the tests that would start after this Unix time"
    )


def pytest_runtest_setup(item):
    deadline = item.config.getoption("--deadline")
    if deadline is not None and time.time() > deadline:
        pytest.skip("not started before --deadline")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        # The workers share their compiled programs, and leave the user's cache alone.
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["DIFFHO_CACHE"] = cache.name
    flags = [os.environ.get("XLA_FLAGS", "")]
    if config.getoption("--quick-compile"):
        flags.append("--xla_backend_optimization_level=0")
    # Later versions have no such flag, and abort on it.
    is_changed = config.getoption("--quick-compile") or config.getoption("--legacy-emitters")
    if is_changed and version("jaxlib").startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(flags).strip()


@pytest.fixture
def agrees(record_property):
    """Checks a value against an outside reference, and keeps both for `make validation`."""

    def check(source, quantity, found, expected, **tolerance):
        record_property("compared", [source, quantity, f"{expected:.6g}", f"{float(found):.6g}"])
        assert float(found) == pytest.approx(expected, **tolerance)

    return check


def pytest_itemcollected(item):
    if "agrees" in item.fixturenames:
        item.add_marker("validation")


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("markexpr") == "validation":
        reports = [r for kind in ("passed", "failed") for r in terminalreporter.getreports(kind)]
        for report in sorted(reports, key=lambda report: report.location[:2]):
            for _, row in report.user_properties:
                terminalreporter.write_line(f"| {' | '.join(row)} |")


@pytest.fixture
def external_data():
    """Public data sets that are not part of the repository; tests that need them skip."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("DIFFHO_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("set DIFFHO_TEST_DATA to the folder of external data sets")
    return folder
