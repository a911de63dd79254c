"""Running and timing on the stand-in. Its times are simulated, so they can be asserted exactly."""

import contextlib
import gc
import statistics
import sys

import numpy as np
import pytest

from tests.tuner.backends.trt import models
from tuner.backends.protocol import DeviceState
from tuner.backends.trt.stopwatch import between_ticks
from tuner.core.errors import DeviceMemoryError, EngineError

INPUTS, EXPECTED = models.dense_sample()


def test_times_are_the_devices_and_leave_out_the_host(load, device):
    device.scenario.enqueue_ms, device.scenario.gpu_ms = 1.0, 0.03
    device.scenario.effects = {"-copy_ppg=off": {"time": 2 / 3}}
    default, tuned = load(), load("-copy_ppg=off")
    slow, fast = (statistics.median(engine.time(INPUTS, 20)) for engine in (default, tuned))
    assert (slow, slow / fast) == pytest.approx((0.03, 1.5), rel=0.01)
    assert default.method == "CUDA events around a CUDA graph, transfers excluded, TF32 on by default"


@pytest.mark.parametrize("milliseconds", [0.0296, 0.0298, 0.0302])
def test_a_quick_engine_is_timed_more_finely_than_the_event_clock_ticks(load, device, milliseconds):
    device.scenario.tick_ms, device.scenario.gpu_ms = 0.002048, milliseconds
    assert statistics.median(load().time(INPUTS, 66)) == pytest.approx(milliseconds, rel=0.003)


def test_a_stall_stays_out_of_the_other_runs_times():
    assert between_ticks([0.028, 0.030, 4.0, 0.029]) == pytest.approx([0.029, 0.029, 4.0, 0.029])


def test_no_room_for_a_graph_is_a_memory_error_and_not_a_slower_way_to_time(load, device):
    device.scenario.memory, device.scenario.graph_bytes = 5 << 19, 1 << 20
    first, second = load(), load()
    with pytest.raises(DeviceMemoryError, match="no memory left for a CUDA graph"):
        second.time(INPUTS, 3)
    first.close()
    assert second.time(INPUTS, 3) and "around a CUDA graph" in second.method


@pytest.mark.parametrize("flags", [{}, {"noCudaGraph": True}])
def test_no_warm_up_run_is_among_the_times(load, device, flags):
    device.scenario.first_run_ms = 500
    assert load(**flags).time(INPUTS, 300) == pytest.approx([1.0] * 300, rel=0.02)
    assert not any(stream.pending for stream in device.streams)


def test_the_timing_flags_are_obeyed_and_stated(load, device):
    device.scenario.enqueue_ms = 5.0
    plain = load(noCudaGraph=True, noTF32=True, noSpinWait=True)
    assert statistics.median(plain.time(INPUTS, 5)) > 4
    assert plain.method == "CUDA events around plain enqueues, transfers excluded, TF32 off by default"
    assert {thing.flags for thing in device.handles.values() if hasattr(thing, "flags")} == {1}
    copying = load(includeDataTransfers=True)
    assert statistics.median(copying.time(INPUTS, 5)) == pytest.approx(1.1, rel=0.01)
    assert "transfers included" in copying.method


@pytest.mark.parametrize("flags", [{}, {"includeDataTransfers": True}])
def test_a_data_dependent_output_falls_back_to_plain_enqueues(load, device, flags, tmp_path):
    case = models.CASES["data-dependent"](tmp_path / "nonzero.onnx")
    engine = load(case=case, **flags)
    for inputs, expected in case.samples:
        assert len(engine.time(inputs, 3)) == 3
        np.testing.assert_array_equal(engine.run(inputs)["y"], expected["y"], strict=True)
    assert "plain enqueues (the engine cannot be captured" in engine.method
    assert device.last_error == 0


def test_rtx_times_the_kernels_made_for_the_shape(load):
    assert load(name="tensorrt-rtx").time(INPUTS, 3) == pytest.approx([1.0] * 3, rel=0.02)


def test_rtx_is_asked_whether_an_engine_can_be_captured(load, device):
    device.scenario.effects = {"-builder:optimization_level=5": {"uncapturable": True}}
    engines = [load(route, name="tensorrt-rtx") for route in ("", "-builder:optimization_level=5")]
    assert [len(engine.time(INPUTS, 3)) for engine in engines] == [3, 3]
    assert ["cannot be captured" in engine.method for engine in engines] == [False, True]


def test_use_profile_is_preferred_and_any_other_may_serve(load, tmp_path):
    case = models.CASES["two-profiles"](tmp_path / "dynamic.onnx")
    case.profiles.append(models.BATCHES)
    engine = load(case=case, useProfile=2)
    for batch, profile in ((4, 2), (32, 1), (8, 2)):
        engine.run(models.dense_sample(batch)[0])
        assert engine._executions[0].bindings.context.active_optimization_profile == profile
    with pytest.raises(EngineError, match=r"shape \[9, 16\], and the engine takes \[1, 16\] to \[8, 16\] in profile 2"):
        engine.run(models.dense_sample(9)[0])
    with pytest.raises(EngineError, match="no profile 3: it has 3"):
        load(case=case, useProfile=3)


@pytest.mark.parametrize(("shape", "reason"), [((1, 12), r"values \[1, 12\]"), ((5, 5), "refuses these inputs")])
def test_bad_values_of_a_shape_input_are_explained(load, shape, reason, tmp_path):
    case = models.CASES["shape-input"](tmp_path / "reshape.onnx")
    with pytest.raises(EngineError, match=reason):
        load(case=case).run(case.samples[0][0] | {"shape": np.array(shape)})


def test_an_empty_batch_runs(load, tmp_path):
    case = models.Case(
        models.dense(tmp_path / "m.onnx", "batch"), [], [{"x": models.Bounds((0, 16), (1, 16), (2, 16))}]
    )
    assert load(case=case).run(models.dense_sample(0)[0])["y"].shape == (0, 16)


def test_an_unwritten_output_cannot_pass_on_what_memory_held(load, device):
    device.scenario.effects = {"-copy_ppg=off": {"unwritten": True}}
    default = load()
    default.run(INPUTS)
    default.close()
    assert np.isnan(load("-copy_ppg=off").run(INPUTS)["y"]).all()


def test_a_kernel_fault_is_reported_and_closing_does_not_hide_it(load, device):
    device.scenario.effects = {"-copy_ppg=off": {"fault": True}}
    with pytest.raises(EngineError, match="illegal memory access"):
        load("-copy_ppg=off").run(INPUTS)


@pytest.mark.parametrize("engines", [1.25, 1.75], ids=["weights", "context"])
def test_an_engine_that_does_not_fit_frees_what_it_took_and_fits_later(load, device, engines):
    device.scenario.memory = int(engines * device.scenario.engine_bytes)
    first = load()
    with pytest.raises(DeviceMemoryError, match="OutOfMemory") as caught:
        load()
    first.close()
    assert caught.traceback and not device.leaks()
    np.testing.assert_allclose(load().run(INPUTS)["y"], EXPECTED["y"], atol=1e-5)


def test_a_failure_in_unknown_words_may_be_a_lack_of_room_only_beside_another_engine(backend, build, device):
    path, tensorrt = build().engine, backend()
    device.scenario.memory, device.scenario.no_room = device.scenario.engine_bytes, "assertion workspace != nullptr"
    with contextlib.closing(tensorrt.load(path)) as first, pytest.raises(DeviceMemoryError, match="workspace"):
        tensorrt.load(path)
    device.scenario.memory = 0
    with pytest.raises(EngineError, match="workspace") as caught:
        tensorrt.load(path)
    assert not first.is_open and type(caught.value) is EngineError


@pytest.mark.parametrize(("trait", "spare"), [("dynamic", 0), ("data-dependent", 32)])
def test_buffers_that_do_not_fit_are_a_memory_error(load, device, trait, spare, tmp_path):
    device.scenario.memory = device.scenario.engine_bytes + spare
    case = models.CASES[trait](tmp_path / "case.onnx")
    with pytest.raises(DeviceMemoryError, match="out of memory"):
        load(case=case).run(case.samples[0][0])


def test_a_forgotten_engine_frees_the_device_and_a_closed_one_says_so(backend, build, device):
    path = build().engine
    run = backend().load(path).run
    gc.collect()
    np.testing.assert_allclose(run(INPUTS)["y"], EXPECTED["y"], atol=1e-5)
    del run
    assert not device.leaks()
    engine = backend().load(path)
    engine.close()
    with pytest.raises(EngineError, match="closed"):
        engine.run(INPUTS)


def test_engines_on_two_devices_take_turns(load, device):
    device.scenario.devices = 2
    for engine in [load(device=0), load(device=1)] * 2:
        np.testing.assert_allclose(engine.run(INPUTS)["y"], EXPECTED["y"], atol=1e-5)


def test_host_code_in_a_plan_runs_only_when_asked_for(backend, build, load):
    with pytest.raises(EngineError, match=r"HostCodeAllowed.*version_compatible=True"):
        backend().load(build(versionCompatible=True).engine)
    assert load(versionCompatible=True).run(INPUTS)


@pytest.mark.parametrize("flags", [{}, {"includeDataTransfers": True}])
def test_a_cache_updated_in_place_is_checked_from_a_fresh_copy(load, flags, tmp_path):
    case = models.kv_cache(tmp_path / "cache.onnx")
    engine = load(case=case, **flags)
    for inputs, expected in case.samples * 2:
        np.testing.assert_array_equal(engine.run(inputs)["present"], expected["present"])
        engine.time(inputs, 3)
    assert inputs["past"].min() == 0


@pytest.mark.parametrize(("streams", "milliseconds"), [(1, 1.0), (2, 0.5), (8, 0.25)])
def test_streams_share_the_gpu_until_it_is_full(load, device, streams, milliseconds):
    device.scenario.occupancy = 0.25
    engine = load()
    assert engine.time_streams(INPUTS, 40, streams) == pytest.approx(milliseconds, rel=0.03)
    assert engine.time_streams(INPUTS, 40, 1) == pytest.approx(1, rel=0.03)
    assert not any(stream.pending for stream in device.streams)


def test_streams_that_do_not_fit_are_a_memory_error_and_spoil_nothing(load, device):
    device.scenario.memory = 2 * device.scenario.engine_bytes
    engine = load()
    with pytest.raises(DeviceMemoryError):
        engine.time_streams(INPUTS, 3, 8)
    np.testing.assert_allclose(engine.run(INPUTS)["y"], EXPECTED["y"], atol=1e-5)


def test_the_drivers_word_on_clocks_throttling_and_other_processes(backend, device):
    device.scenario.devices = 2
    tensorrt = backend(device=1)
    assert tensorrt.device_state() == DeviceState(1800)
    device.scenario.throttle_bits, device.scenario.clock_mhz, device.scenario.other_processes = 0x67, 900, 2
    assert tensorrt.device_state() == DeviceState(900, ("power cap", "temperature"), 2)


@pytest.mark.parametrize("lacking", ["package", "library", "driver"])
def test_without_nvml_the_device_says_nothing(backend, device, monkeypatch, lacking):
    device.reset(nvml=lacking != "library", driver=0 if lacking == "driver" else 13000)
    with monkeypatch.context() as patch:
        if lacking == "package":
            patch.setitem(sys.modules, "pynvml", None)
        assert backend().device_state() is None
