"""The limits that containers, batch systems and shells put on memory."""

import numpy as np
import psutil
import pytest

from diffho._core import memory
from diffho.io import read_images

V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"
UNLIMITED_V1 = 2**63 - 4096


@pytest.fixture
def confine(tmp_path, monkeypatch):
    """Puts this process in a made-up control group, whose tree is mounted from `root` down."""

    def confine(membership, root, file_system, files):
        mount = tmp_path / "groups"
        (tmp_path / "cgroup").write_text(f"3:cpu:/elsewhere\n{membership}\n")
        (tmp_path / "mountinfo").write_text(
            "1 0 8:1 / / rw - ext4 /dev/root rw\n"
            f"2 1 0:3 {root} {mount} rw shared:4 - {file_system}\n"
        )
        for name, content in files.items():
            (mount / name).parent.mkdir(parents=True, exist_ok=True)
            (mount / name).write_text(f"{content}\n")

    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    memory._granted_memory.cache_clear()
    yield confine
    memory._granted_memory.cache_clear()


LAYOUTS = {
    "docker 2": ("0::/", "/", V2, {"memory.max": 5000}),
    "slurm 2": (
        "0::/job/step/task",
        "/",
        V2,
        {"job/memory.max": 5000, "job/step/memory.max": 9000, "job/step/task/memory.max": "max"},
    ),
    "own group 2": ("0::/a/b", "/", V2, {"a/b/memory.max": 5000, "a/c/memory.max": 10}),
    "docker 1": ("4:memory:/docker/x", "/docker/x", V1, {"memory.limit_in_bytes": 5000}),
    "nested in docker 1": (
        "4:memory:/docker/x/job",
        "/docker/x",
        V1,
        {"memory.limit_in_bytes": 9000, "job/memory.limit_in_bytes": 5000},
    ),
    "slurm 1": (
        "4:hugetlb,memory:/job/step",
        "/",
        V1,
        {"job/memory.limit_in_bytes": 5000, "job/step/memory.limit_in_bytes": UNLIMITED_V1},
    ),
    "hidden pod 1": (
        "4:memory:/pod/x",
        "/pod/x",
        V1,
        {"memory.limit_in_bytes": UNLIMITED_V1, "memory.stat": "hierarchical_memory_limit 5000"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_holds_for_studies_and_images(confine, tmp_path, layout):
    confine(*LAYOUTS[layout])
    assert memory.host_memory() == 5000
    memory.require_memory(5000, "This", "", on_host=True)
    np.save(tmp_path / "a.npy", np.zeros((7, 10, 10), "u1"))
    with pytest.raises(memory.TooLargeError, match="a.npy: 7 × 10 × 10 pixels"):
        read_images(tmp_path / "a.npy")
    assert len(read_images(tmp_path / "a.npy", step=2)) == 4


def test_a_cpu_has_the_hosts_limit(confine):
    if memory.jax.default_backend() != "cpu":
        pytest.skip("an accelerator has its own memory")
    confine(*LAYOUTS["slurm 2"])
    with pytest.raises(memory.TooLargeError, match="This would need.*Do less"):
        memory.require_memory(5001, "This", "Do less.")


@pytest.mark.parametrize("layout", [None, ("0::/a", "/", V2, {"a/memory.max": "max"})])
def test_without_a_limit_the_machine_has_its_whole_memory(confine, layout):
    if layout:
        confine(*layout)
    assert memory._granted_memory() == psutil.virtual_memory().total


def test_an_address_space_limit_counts_what_is_already_mapped(monkeypatch):
    resource = pytest.importorskip("resource")
    limit = psutil.Process().memory_info().vms + 10**8
    monkeypatch.setattr(resource, "getrlimit", {resource.RLIMIT_AS: (limit, -1)}.get)
    assert memory.host_memory() == pytest.approx(10**8, rel=0.1)
