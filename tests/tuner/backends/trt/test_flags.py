"""trtexec's less common flags on the stand-in, from the builder's settings to right outputs."""

import numpy as np
import pytest

from tests.standins.trt_setup import plan_header
from tests.tuner.backends.trt import models
from tuner.backends.trt.options import IO_FORMATS
from tuner.core.errors import BuildError, EngineError, TunerError
from tuner.graph.model import read_interface
from tuner.settings.arguments import read_arguments

INPUTS, EXPECTED = models.dense_sample()


def assert_right(engine, case=None):
    for inputs, expected in case.samples if case else [(INPUTS, EXPECTED)]:
        np.testing.assert_allclose(engine.run(inputs)["y"], expected["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("switch", "flags"),
    [
        ("stripWeights", ["STRIP_PLAN"]),
        ("stripAllWeights", ["REFIT", "STRIP_PLAN"]),
        ("allowWeightStreaming", ["WEIGHT_STREAMING"]),
        ("directIO", ["DIRECT_IO"]),
        ("distributiveIndependence", ["DISTRIBUTIVE_INDEPENDENCE"]),
        ("monitorMemory", ["MONITOR_MEMORY"]),
        ("noBuilderCache", ["DISABLE_TIMING_CACHE"]),
        ("noCompilationCache", ["DISABLE_COMPILATION_CACHE"]),
        ("excludeLeanRuntime", ["EXCLUDE_LEAN_RUNTIME"]),
    ],
)
def test_each_switch_sets_its_builder_flags(build, switch, flags):
    assert plan_header(build(noTF32=True, skipInference=True, **{switch: True}).engine)["flags"] == flags


def test_values_reach_the_builder_the_parser_and_the_network(build):
    built = build(
        avgTiming=3,
        maxTactics=5,
        tilingOptimizationLevel=3,
        l2LimitForTiling=4096,
        profilingVerbosity="default",
        runtimePlatform="windowsamd64",
        preview="+aliasedPluginIO1003,-runtimeActivationResize",
        pluginInstanceNorm=True,
        enablePluginOverride=True,
        markDebug="h,x",
        markUnfusedTensorsAsDebugTensors=True,
    )
    header = plan_header(built.engine)
    assert {name: value.rpartition(".")[2] for name, value in header["settings"].items()} == {
        "builder_optimization_level": "3",
        "avg_timing_iterations": "3",
        "max_num_tactics": "5",
        "tiling_optimization_level": "FULL",
        "l2_limit_for_tiling": "4096",
        "profiling_verbosity": "LAYER_NAMES_ONLY",
        "runtime_platform": "WINDOWS_AMD64",
    }
    assert header["previews"] == {"ALIASED_PLUGIN_IO_10_03": True, "RUNTIME_ACTIVATION_RESIZE_10_10": False}
    assert (header["parser_flags"], header["debugged"]) == (["ENABLE_PLUGIN_OVERRIDE"], ["h", "x", "*"])


def test_pi_is_short_for_plugin_instance_norm():
    assert read_arguments(["--pi"]).plain == {"pluginInstanceNorm": "true"}


def test_the_parsers_plugins_can_be_left_out_of_a_version_compatible_engine(build):
    built = (build(vc=True, ignoreParsedPluginLibs=ignore) for ignore in (False, True))
    assert [plan_header(each.engine)["stored_plugins"] for each in built] == [["nvinfer_vc_plugin"], []]


def test_a_timing_that_the_cache_lacks_can_fail_a_build(build):
    flags = {"timingCacheFile": "timings", "errorOnTimingCacheMiss": True}
    build(timingCacheFile="timings")
    assert build(**flags).notes == ()
    with pytest.raises(BuildError, match="Timing cache miss"):
        build("-tactic:splitk=off", **flags)


@pytest.mark.parametrize(("names", "found"), [("*", ["/up", "/down"]), ("/d*n", ["/down"]), ("/up", ["/up"])])
def test_attentions_are_named_with_one_wildcard(build, names, found, tmp_path):
    case = models.Case(models.attentions(tmp_path / "attention.onnx"), [])
    assert plan_header(build(case=case, decomposableAttentions=names).engine)["decomposable"] == found


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"markDebug": "hh"}, "no tensor that can be marked. Did you mean h"),
        ({"decomposableAttentions": "/up"}, "Attention nodes are: none"),
        ({"inputIOFormats": "chw,chw"}, "one for each of x"),
        ({"outputIOFormats": "fp16:chw"}, "asks for 'y' as HALF, but it is FLOAT"),
    ],
)
def test_a_flag_that_does_not_fit_the_model_is_refused_before_any_build(backend, flags, message, tmp_path):
    model = models.dense(tmp_path / "model.onnx")
    with pytest.raises(TunerError, match=message):
        backend(**flags).inspect(model, read_interface(model))


@pytest.mark.parametrize("name", IO_FORMATS)
@pytest.mark.parametrize("flag", ["inputIOFormats", "outputIOFormats"])
def test_tensors_are_fed_and_read_in_every_format(load, flag, name, tmp_path):
    case = models.convolution(tmp_path / "conv.onnx", spatial=(2, 4, 5) if "d" in name else (4, 5))
    engine = load(case=case, **{flag: f"fp32:{name}"})
    assert_right(engine, case)
    formats = {tensor["formats"] for tensor in engine._plan.engine._tensors.values()}
    assert len(formats) == (1 if name == "chw" else 2)


def test_a_stripped_engine_is_refitted_from_the_model_and_refused_without_it(backend, build, load):
    assert_right(load(stripWeights=True, model="model.onnx"))
    with pytest.raises(EngineError, match="built without its weights"):
        backend().load(build(stripWeights=True, model="model.onnx").engine)
    with pytest.raises(TunerError, match="cannot come from a -precision: knob"):
        build(stripWeights=True, model="the_users_own.onnx")


def test_a_stripped_engine_is_refused_with_another_model(backend, build, tmp_path):
    plan = build(stripWeights=True, model="model.onnx").engine
    with pytest.raises(EngineError, match="cannot refit the engine"):
        backend(model=models.single(tmp_path / "other.onnx", "Neg")).load(plan)


@pytest.mark.parametrize(
    ("budget", "kept"), [("-2", 1000), (-1, 700), ("12.5%", 125), (0, 0), ("0.5K", 512), ("1G", 1000)]
)
def test_a_weight_streaming_budget_is_a_size_a_share_or_automatic(load, budget, kept):
    assert load(allowWeightStreaming=True, weightStreamingBudget=budget)._plan.engine.weight_streaming_budget_v2 == kept


def test_a_lean_runtime_loads_the_engine_with_the_same_limits_on_files(load, tmp_path):
    library, _ = models.plugin(tmp_path, "lean")
    engine = load(vc=True, leanDLLPath=library, tempdir=".", tempfileControls="in_memory:deny,temporary:allow")
    assert engine._plan.engine._loaded_with == {
        "is_lean": True,
        "engine_host_code_allowed": "True",
        "temporary_directory": str(tmp_path),
        "tempfile_control_flags": "2",
    }
    with pytest.raises(TunerError, match="Cannot load --leanDLLPath"):
        load(vc=True, leanDLLPath="absent.so")


@pytest.mark.parametrize("name", ["tensorrt", "tensorrt-rtx"])
@pytest.mark.parametrize("strategy", ["static", "profile", "runtime"])
def test_each_allocation_strategy_serves_changing_shapes(load, strategy, name, tmp_path):
    case = models.CASES["two-profiles"](tmp_path / "dynamic.onnx")
    engine = load(case=case, name=name, allocationStrategy=strategy, persistentCacheRatio=0.25)
    assert_right(engine, case)
    assert engine._executions[0].bindings.context.persistent_cache_limit == 1 << 18
