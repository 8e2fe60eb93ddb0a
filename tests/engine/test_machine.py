from types import SimpleNamespace

import pytest

from engine import machine

GB = 10**9


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A node of 32 cores, two threads each, and 100 GB, whose cgroup files the test writes."""
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))

    def write(membership, files):
        for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
            path = (tmp_path / "sys/fs/cgroup" / name).resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        return tmp_path

    return write


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 32),
        ("0::/", {"cpu.max": "max 100000"}, 32),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "800000 100000"}, 3),
        ("0::/my jobs", {"my jobs/cpu.max": "300000 100000"}, 3),
        ("4:cpu,cpuacct:/docker/abc\n3:cpuset:/", quota("cpu,cpuacct", 400_000), 4),
        ("4:cpuacct,cpu:/", quota("cpu", 400_000), 4),
        ("4:cpu:/", quota("cpu", -1), 32),
    ],
)
def test_threads_follow_the_tightest_cpu_limit(node, membership, files, cores):
    assert machine.usable_cores(node(membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {"memory.max": "max"}, 100),
        ("0::/", {"memory.max": 8 * GB, "memory.stat": f"anon {GB}\nfile {6 * GB}"}, 7),
        ("0::/", {"memory.max": 8 * GB, "memory.stat": f"anon {GB}\nshmem {2 * GB}"}, 5),
        ("0::/", {"memory.max": GB, "memory.stat": f"anon {2 * GB}"}, 0),
        ("0::/pod/box", {"pod/memory.max": 4 * GB, "pod/box/memory.max": "max"}, 4),
        ("5:memory:/abc", {"memory/memory.limit_in_bytes": 8 * GB, "memory/memory.stat": f"total_rss {GB}"}, 7),
        ("5:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, 100),
    ],
)
def test_free_memory_is_the_tightest_limit_less_what_cannot_give_way(node, membership, files, free):
    assert machine.free_memory(node(membership, files)) == free * GB
