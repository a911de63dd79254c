"""The runtime ignores names that it does not know, so each knob is checked by its effect."""

import re
import time

import numpy as np
import psutil
import pytest

from routes import Knobs
from tests.tuner.backends.ort import models
from tuner.backends.ort import optimizers
from tuner.backends.ort.excerpts import excerpts
from tuner.backends.ort.options import OPTIMIZER, graph_options, run_options
from tuner.backends.ort.session import INFORMATION, open_session
from tuner.core.errors import EngineError
from tuner.graph.outline import read_outline


@pytest.fixture
def model(tmp_path):
    return models.transformer(tmp_path / "m.onnx")


@pytest.fixture
def log_of(model, capfd):
    def opened(route):
        capfd.readouterr()
        open_session(model, graph_options(route) | run_options(route) | {"log_severity_level": INFORMATION})
        return capfd.readouterr().err

    return opened


def test_only_optimisers_that_fire_are_knobs(backend, model, tmp_path, capfd):
    listed = backend.knobs([model])
    assert capfd.readouterr() == ("", "")
    assert {f"{OPTIMIZER}BiasGeluFusion", "-ort:gelu_approximation", "-ort:level"} <= set(listed.knobs)
    assert f"{OPTIMIZER}ConvActivationFusion" not in listed.knobs
    both = backend.knobs([model, models.residual(tmp_path / "other.onnx")]).knobs
    assert (
        {f"{OPTIMIZER}BiasGeluFusion", f"{OPTIMIZER}ConvActivationFusion"} <= set(both) < set(backend.knobs([]).knobs)
    )


@pytest.mark.parametrize("options", [{}, models.EXTERNAL])
def test_excerpts_of_a_huge_graph_give_the_same_knobs(options, backend, tmp_path, monkeypatch):
    """A long plain stretch, in which nothing fires, lies between a convolution and a product with its bias."""
    net = models.Net()
    x = net.node("Flatten", net.node("Relu", net.conv("x", 16, 16)))
    for _ in range(3000):
        x = net.node("Sin", x)
    net.node("Add", net.node("MatMul", x, net.weight(256, 16)), net.weight(16), output="y")
    model = net.save(tmp_path / "m.onnx", {"x": [1, 16, 4, 4]}, {"y": [1, 16]}, **options)
    by_excerpts = list(backend.knobs([model]).knobs)
    monkeypatch.setattr(optimizers, "MAX_WHOLE_NODES", 10_000)
    whole = list(backend.knobs([model]).knobs)
    assert {f"{OPTIMIZER}ConvActivationFusion", f"{OPTIMIZER}MatMulAddFusion"} <= set(whole)
    assert by_excerpts == whole
    assert sum(len(each.graph.node) for each in excerpts(read_outline(model), model)) < 1000


def test_knobs_that_cannot_gain_or_be_timed_in_pairs_are_listed_but_not_searched(backend, model):
    listed = backend.knobs([model])
    assert set(listed.knobs) - set(listed.searched) >= {"-ort:spinning", f"{OPTIMIZER}ConstantSharing"}
    assert dict(Knobs.from_json(listed.knobs.to_json())) == dict(listed.knobs)


def test_knobs_that_a_plain_session_would_undo_are_searched_only_to_repair_a_model(backend, model, monkeypatch):
    undone = {"-ort:level", f"{OPTIMIZER}BiasGeluFusion"}
    searched = set(backend.knobs([model]).searched)
    assert "-ort:gelu_approximation" in searched and not undone & searched

    def break_after_optimising(*arguments):
        open_session(*arguments)
        raise EngineError("An optimiser left the graph invalid.")

    monkeypatch.setattr(optimizers, "open_in_place", break_after_optimising)
    assert undone <= set(backend.knobs([model]).searched)


def test_defaults_change_nothing_and_every_other_value_changes_the_engine(backend, build, model):
    knobs = backend.knobs([model]).knobs
    default = build(model).identity
    assert build(model, {name: knob.default for name, knob in knobs.items()}).identity == default
    inert = {
        f"{name}={value}"
        for name, knob in knobs.items()
        for value in knob.values
        if value != knob.default and build(model, {name: value}).identity == default
    }
    # The highest level adds only layouts for convolutions, equal constants run alike whether shared or not, and the
    # runtime may fuse this model's residual norms by itself.
    assert inert - {"-ort:fusions=on"} == {"-ort:level=extended", f"{OPTIMIZER}ConstantSharing=off"}


def test_every_optimiser_can_be_turned_off(backend, log_of):
    everything_off = {name: "off" for name in backend.knobs([]).knobs if name.startswith(OPTIMIZER)}
    assert len(everything_off) > 30
    still_running = set(re.findall(r"GraphTransformer (\w+) modified", log_of(everything_off)))
    assert still_running <= optimizers.COMPULSORY


@pytest.mark.parametrize(
    ("knob", "value", "logged"),
    [
        ("-ort:parallel_branches", "on", "execution_mode:1"),
        ("-ort:dynamic_block_base", "4", "Dynamic block base set to 4"),
        ("-ort:memory_pattern", "off", "enable_mem_pattern:0"),
        ("-ort:memory_arena", "off", "enable_cpu_mem_arena:0"),
    ],
)
def test_the_runtime_reports_the_option(knob, value, logged, log_of):
    assert logged not in log_of({})
    assert logged in log_of({knob: value})


def thread_seconds():
    return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}


@pytest.mark.parametrize("count", [1, 3])
def test_threads(count, backend, build, model):
    engine = build(model, {"-ort:threads": str(count)}).engine
    before = thread_seconds()
    loaded = backend.load(engine)
    assert len(thread_seconds().keys() - before.keys()) == count - 1
    loaded.close()


def test_prepacking_changes_the_kernel(backend, build, tmp_path):
    model = models.chain(tmp_path / "m.onnx", widths=(700, 64))
    sample = {"x": np.random.default_rng(0).normal(size=(8, 700)).astype(np.float32)}
    on, off = (
        backend.load(build(model, {"-ort:prepacking": value}).engine).run(sample)["y"] for value in ("on", "off")
    )
    assert not np.array_equal(on, off)
    np.testing.assert_allclose(on, off, atol=1e-4)


def test_no_thread_spins_after_timing(backend, build, tmp_path):
    model = models.chain(tmp_path / "m.onnx", widths=(512, 512))
    built, others = build(model, {"-ort:threads": "2"}), thread_seconds()
    engine = backend.load(built.engine)
    times = engine.time({"x": np.ones((256, 512), np.float32)}, 3)
    assert len(times) == 3 and min(times) > 0
    before = thread_seconds()
    (worker,) = before.keys() - others.keys()
    time.sleep(0.06)
    assert thread_seconds()[worker] - before[worker] < 0.025
