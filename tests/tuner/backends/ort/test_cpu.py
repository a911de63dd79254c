"""CPU limits. The cgroups are folders made here, and affinity is real."""

import os

import psutil
import pytest

import tuner
from tests.tuner.backends.ort import models
from tuner.backends.ort import cpu
from tuner.backends.ort.usage import snippet

V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "35 25 0:30 {} /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct"


def v1(folder, quota):
    return {f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{folder}/cpu.cfs_period_us": "100000"}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Eight physical cores of two threads each."""

    def make(mounts="", member="", limits=(), allowed=range(16)):
        files = {"proc/self/mountinfo": mounts, "proc/self/cgroup": member}
        files |= {f"sys/fs/cgroup/{name}": text for name, text in dict(limits).items()}
        for core in range(16):
            files[f"sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"] = f"{core % 8},{core % 8 + 8}"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(cpu, "_ROOT", tmp_path)
        monkeypatch.setattr(os, "cpu_count", lambda: 16)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)

    return make


@pytest.mark.parametrize(
    ("mounts", "member", "limits", "size"),
    [
        (V2, "0::/", {"cpu.max": "max 100000"}, None),
        (V2, "0::/", {"cpu.max": "150000 100000"}, 2),
        (V2, "0::/", {"cpu.max": "10000 100000"}, 1),
        (V2, "0::/", {"cpu.max": "1200000 100000"}, 8),
        (V2, "0::/", {"cpu.max": "6400000 100000"}, None),
        (V2, "0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (V2, "0::/mine", {"other/cpu.max": "100000 100000"}, None),
        (V1.format("/"), "5:cpuset:/\n4:cpu,cpuacct:/job", v1("job", "400000") | v1(".", "-1"), 4),
        (V1.format("/docker/1f"), "4:cpu,cpuacct:/docker/1f", v1(".", "200000"), 2),
        (f"{V2}\n{V1.format('/')}", "4:cpu,cpuacct:/\n0::/", v1(".", "-1"), None),
        ("", "", {}, None),
    ],
)
def test_a_cgroups_quota_sizes_the_pool(mounts, member, limits, size, host):
    host(mounts, member, limits)
    assert cpu.pool_size() == size


@pytest.mark.parametrize(("allowed", "size"), [([0, 1, 2], 3), ([0, 8, 1, 9], 2), (range(16), None)])
def test_affinity_gives_a_thread_to_each_physical_core(allowed, size, host):
    host(allowed=allowed)
    assert cpu.pool_size() == size


@pytest.fixture
def one_core():
    if not hasattr(os, "sched_setaffinity") or os.cpu_count() == 1:
        pytest.skip("there is no second core to keep off")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    yield
    os.sched_setaffinity(0, allowed)


def threads():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.usefixtures("one_core")
@pytest.mark.parametrize(
    ("route", "more"), [({}, 0), ({"-ort:parallel_branches": "on"}, 0), ({"-ort:threads": "2"}, 1)]
)
def test_on_one_allowed_core_only_a_route_adds_threads(route, more, backend, build, tmp_path):
    model = models.chain(tmp_path / "m.onnx")
    assert "-ort:threads" in backend.knobs([model]).searched
    engine, scope, before = build(model, route).engine, {}, threads()
    opened = [backend.load(engine), tuner.load_engine(engine)]
    exec(snippet(str(engine), route), scope)
    assert len(threads() - before) == more * len([*opened, scope["session"]])


def test_the_snippet_keeps_the_limit_that_the_engine_was_tuned_under(build, tmp_path, monkeypatch):
    model = models.chain(tmp_path / "m.onnx")
    with monkeypatch.context() as limited:
        limited.setattr(cpu, "pool_size", lambda: 3)
        built = build(model)
        assert build(model, {"-ort:threads": "3"}).identity == built.identity
    assert "intra_op_num_threads = 3" in snippet(str(built.engine), {})
