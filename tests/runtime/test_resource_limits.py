"""The settings that limit threads and memory. Control groups are read from a mock file system."""

import os

import joblib
import pytest
from support.processes import run_python
from support.runtime_cases import requires_linux, requires_openmp

import knnfast
from knnfast._core import resource_limits, threads


def write_cgroup_files(root, membership, files, mounts=""):
    """Under `root`, write `membership` and `mounts` to proc/self, and `files` to sys/fs/cgroup."""
    contents = {root / "sys/fs/cgroup" / name: text for name, text in files.items()}
    contents[root / "proc/self/cgroup"] = membership
    contents[root / "proc/self/mountinfo"] = mounts
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(text))


@requires_openmp
@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param("0::/", {"cpu.max": "200000 100000"}, 2, id="v2"),
        pytest.param(
            "0::/pod/job",
            {"pod/cpu.max": "150000 100000", "pod/job/cpu.max": "max 100000"},
            2,
            id="v2_parent_quota",
        ),
        pytest.param(
            "3:cpu,cpuacct:/host/job\n0::/",
            {"cpu/cpu.cfs_quota_us": "2000", "cpu/cpu.cfs_period_us": "1000"},
            2,
            id="v1_in_container",
        ),
        pytest.param(
            "1:cpu:/job",
            {"cpu/job/cpu.cfs_quota_us": "100", "cpu/job/cpu.cfs_period_us": "1000"},
            1,
            id="v1_fraction_of_a_core",
        ),
        pytest.param(
            "1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 64, id="v1_unlimited"
        ),
        pytest.param("0::/my job", {"my job/cpu.max": "300000 100000"}, 3, id="space_in_name"),
        pytest.param(
            "0::/caf\udce9", {"caf\udce9/cpu.max": "300000 100000"}, 3, id="not_utf8", marks=requires_linux
        ),
        pytest.param("", {}, 64, id="no_cgroup"),
    ],
)
def test_cpu_quota_limits_the_thread_count_on_64_cores(
    membership, files, expected, tmp_path, monkeypatch, many_cores
):
    write_cgroup_files(tmp_path, membership, files)
    monkeypatch.setattr(threads, "get_cpu_quota", lambda: resource_limits.get_cpu_quota(tmp_path))
    assert knnfast.info()["threads"] == threads.get_thread_count(-1) == expected


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("0::/job", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
    ids=["v2", "v1"],
)
def test_memory_limit_is_read_from_the_cgroup(membership, limit_file, tmp_path):
    write_cgroup_files(tmp_path, membership, {limit_file: "1000000", "memory.max": "max"})
    assert resource_limits.get_memory_limit(tmp_path) == 10**6


@pytest.mark.parametrize(
    ("membership", "mount", "files"),
    [
        pytest.param(
            "2:cpu,cpuacct:/host/my pod/job",
            r"/host/my\040pod /sys/fs/cgroup/cpu,cpuacct ro shared:1 - cgroup cgroup rw,cpu,cpuacct",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "3000", "cpu,cpuacct/job/cpu.cfs_period_us": "1000"},
            id="v1",
        ),
        pytest.param(
            "0::/pod/job",
            "/pod /sys/fs/cgroup/unified rw - cgroup2 none rw",
            {"unified/job/cpu.max": "3000 1000"},
            id="v2",
        ),
    ],
)
def test_cpu_quota_is_found_below_the_cgroup_that_a_container_mounts(membership, mount, files, tmp_path):
    mounts = f"1 0 0:1 / / rw - ext4 /dev/sda rw\n2 1 0:2 {mount}\n"
    write_cgroup_files(tmp_path, membership, files, mounts)
    assert resource_limits.get_cpu_quota(tmp_path) == 3


@requires_openmp
@pytest.mark.parametrize(("n_jobs", "expected"), [(1, 1), (3, 3), (100, 64), (-2, 63), (None, 64)])
def test_joblib_config_sets_the_default_thread_count(n_jobs, expected, many_cores):
    with joblib.parallel_config(n_jobs=n_jobs):
        assert knnfast.info()["threads"] == expected
        assert threads.get_thread_count(5) == 5
        assert threads.get_thread_count(-1) == 64
    assert knnfast.info()["threads"] == 64


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "PYTHON_CPU_COUNT"])
def test_environment_variable_limits_the_thread_count(variable):
    assert run_python("import knnfast; print(knnfast.info()['threads'])", **{variable: "1"}).stdout == "1\n"
