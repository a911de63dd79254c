"""The real TensorRT-RTX parser and builder, which need no GPU."""

import onnx
import pytest

from tests.standins.trt_setup import unbind_polygraphy
from tests.tuner.backends.trt import models
from tests.tuner.backends.trt.models import node
from tuner.backends.trt import probe_models
from tuner.backends.trt.backend import TensorRtRtxBackend
from tuner.backends.trt.bindings import _output_allocator
from tuner.backends.trt.configuration import mark_network
from tuner.backends.trt.library import RTX, open_library
from tuner.backends.trt.loading import LoadedPlan
from tuner.backends.trt.network import parse
from tuner.core.errors import BuildError, EngineError, TunerError
from tuner.core.tensors import Interface
from tuner.graph.model import read_interface
from tuner.settings import Settings

pytest.importorskip("tensorrt_rtx")
BUILD_ONLY = ["--backend=tensorrt-rtx", "--skipInference", "--onnx=source/model.onnx", "--saveEngine=model.plan"]
PLAN_START = b"vtrt"


def open_backend(**settings):
    unbind_polygraphy()
    return TensorRtRtxBackend(Settings(skip_inference=True, **settings))


@pytest.mark.parametrize("trait", [trait for trait in models.CASES if trait != "data-dependent"])
def test_each_trait_is_inspected_and_built(trait, tmp_path):
    case, backend = models.CASES[trait](tmp_path / "source" / "model.onnx"), open_backend()
    declared = read_interface(case.model)
    assert backend.inspect(case.model, declared).interface == declared
    assert backend.build(case.model, {}, case.profiles, tmp_path).engine.read_bytes().startswith(PLAN_START)


def test_equal_builds_are_identical_and_tf32_changes_one(tmp_path):
    model, backend = models.dense(tmp_path / "model.onnx"), open_backend()
    first, again, exact = (backend.build(model, route, [], tmp_path) for route in ({}, {}, {"-builder:tf32": "off"}))
    assert first.identity == again.identity != exact.identity
    assert open_backend(no_tf32=True).build(model, {}, [], tmp_path).identity == exact.identity


def test_a_dropped_route_and_a_failed_build_give_their_reasons(tmp_path):
    with pytest.raises(BuildError, match="reads back as ''"):
        open_backend().build(models.dense(tmp_path / "static.onnx"), {"-copy_ppg": "off"}, [], tmp_path)
    with pytest.raises(BuildError, match="no optimization profile has been defined"):
        open_backend().build(models.dense(tmp_path / "dynamic.onnx", "batch"), {}, [], tmp_path)


@pytest.mark.parametrize(("content", "reason"), [(b"", "no outputs"), (b"\x08\x0a\x3a\xff", "cannot parse")])
def test_a_file_that_is_no_model_is_refused(content, reason, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(TunerError, match=reason):
        open_backend().inspect(tmp_path / "model.onnx", Interface((), ()))


def test_a_standard_plugin_is_found_and_an_unknown_operator_names_the_flags(tmp_path):
    attributes = {"output_height": 2, "output_width": 2, "sampling_ratio": 0, "spatial_scale": 1.0, "mode": 1}
    inputs = {"x": ("float32", [1, 3, 8, 8]), "boxes": ("float32", [2, 4]), "images": ("int32", [2])}
    nodes = [node("ROIAlign_TRT", list(inputs), ["y"], plugin_version="2", **attributes)]
    model = models.save(tmp_path / "plugin.onnx", nodes, inputs, {"y": ("float32", [2, 3, 2, 2])})
    try:
        assert open_backend().inspect(model, read_interface(model)).interface.outputs[0].dims == (2, 3, 2, 2)
    except BuildError as error:
        # The plugin itself asks for a GPU.
        assert "Cuda Error in ROIAlign" in str(error) and "--staticPlugins" not in str(error)
    with pytest.raises(TunerError, match=r"Unheard node 'only'.*--staticPlugins"):
        open_backend().inspect(models.single(tmp_path / "unknown.onnx", "Unheard"), Interface((), ()))


def test_a_library_that_holds_no_plugin_is_refused(tmp_path):
    library, _ = models.plugin(tmp_path, "Nothing")
    with pytest.raises(TunerError, match=r"Cannot register the plugin library .*libNothing"):
        open_backend(dynamic_plugins=(library,)).describe()


@pytest.mark.parametrize(
    "setting",
    [
        {"mem_pool_size": "workspace:1G,tacticSharedMem:48K"},
        {"builder_optimization_level": 0},
        {"max_aux_streams": 2},
        {"sparsity": "enable"},
        {"tactic_sources": "-JIT_CONVOLUTIONS"},
        {"avg_timing": 2},
        {"max_tactics": 3},
        {"tiling_optimization_level": 1},
        {"l2_limit_for_tiling": 1 << 20},
        {"no_builder_cache": True},
        {"no_compilation_cache": True},
        {"error_on_timing_cache_miss": True},
        {"direct_io": True},
        {"preview": "+runtimeActivationResize,-aliasedPluginIO1003"},
        {"runtime_platform": "SameAsBuild"},
        {"plugin_instance_norm": True},
        {"enable_plugin_override": True},
        {"distributive_independence": True},
        {"monitor_memory": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_the_builder_takes_each_flag(setting, tmp_path):
    built = open_backend(**setting).build(models.dense(tmp_path / "model.onnx"), {}, [], tmp_path)
    assert built.engine.read_bytes().startswith(PLAN_START)


@pytest.mark.parametrize(
    "setting",
    [
        {"profiling_verbosity": "none"},
        {"profiling_verbosity": "layer_names_only"},
        {"input_io_formats": "fp16:hwc8"},
        {"output_io_formats": "chw2"},
        {"allow_weight_streaming": True},
        {"mark_debug": "h"},
        {"mark_unfused_tensors_as_debug_tensors": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_each_of_these_flags_changes_the_plan(setting, tmp_path):
    model = models.convolution(tmp_path / "model.onnx", "float16").model
    plain, flagged = (open_backend(**given).build(model, {}, [], tmp_path).identity for given in ({}, setting))
    assert plain != flagged


def test_named_attentions_become_decomposable(tmp_path):
    # Only the network is looked at: with no GPU, RTX 1.7's builder crashes on any Attention.
    settings = Settings(skip_inference=True, decomposable_attentions="/up*")
    unbind_polygraphy()
    library = open_library(RTX, settings)
    parsed = parse(library, settings, models.attentions(tmp_path / "model.onnx"))
    mark_network(library.trt, settings, parsed)
    layers = [layer for layer in parsed.layers if layer.type == library.trt.LayerType.ATTENTION_INPUT]
    for layer in layers:
        layer.__class__ = library.trt.IAttentionInputLayer
    assert {layer.attention.name: layer.attention.decomposable for layer in layers} == {"/up": True, "/down": False}


def test_the_doctors_models_build(tmp_path):
    for model in (probe_models.dense(tmp_path, 8, 2), probe_models.kv_cache(tmp_path)):
        assert open_backend().build(model.path, {}, [], tmp_path).engine.read_bytes().startswith(PLAN_START)


@pytest.mark.parametrize("operator", ["NonZero", "Unique"])
def test_a_standard_operator_that_is_lacking_gets_no_advice_about_plugins(operator, tmp_path):
    with pytest.raises(BuildError, match=f"{operator} node 'only': it does not implement this standard") as caught:
        open_backend().inspect(models.single(tmp_path / "model.onnx", operator), Interface((), ()))
    assert "plugin" not in str(caught.value).lower()


@pytest.mark.parametrize("nodes", [[node("MatMul", ["x", "w"], ["y"])], [node("Relu", ["x"], ["y"])]])
def test_an_input_of_unknown_rank_is_named_whether_or_not_it_parses_as_a_scalar(nodes, cli, tmp_path):
    unranked = ("float32", None)
    model = models.save(tmp_path / "m.onnx", nodes, {"x": unranked}, {"y": unranked}, {"w": models.WEIGHTS})
    ran = cli("run", "--backend=tensorrt-rtx", "--skipInference", f"--onnx={model}", "--shapes=x:4x16")
    assert ran.code == 2 and "'x' has an unknown rank" in ran.err and "driver" not in ran.err


def test_an_input_of_unknown_rank_builds_as_a_scalar_where_the_user_says_that_it_is_one(tune, tmp_path):
    unranked = ("float32", None)
    models.save(tmp_path / "source" / "model.onnx", [node("Relu", ["x"], ["y"])], {"x": unranked}, {"y": unranked})
    assert tune(*BUILD_ONLY, "--shapes=x:scalar")["verdict"] == "built"


def test_a_parse_error_leaves_out_the_lack_of_a_driver(tmp_path):
    scalar = ("float32", [])
    model = models.save(tmp_path / "m.onnx", [node("MatMul", ["x", "x"], ["y"])], {"x": scalar}, {"y": scalar})
    with pytest.raises(BuildError, match=r"MatMul node 0: .*rank >= 1") as caught:
        open_backend().inspect(model, Interface((), ()))
    assert "driver" not in str(caught.value)


@pytest.mark.parametrize("switch", ["refit", "strip_weights", "strip_all_weights"])
def test_a_refittable_engine_builds_or_says_that_it_needs_a_gpu(switch, tmp_path):
    try:
        assert (
            open_backend(**{switch: True})
            .build(models.dense(tmp_path / "model.onnx"), {}, [], tmp_path)
            .engine.exists()
        )
    except BuildError as error:
        assert str(error).endswith("Run it on a GPU.")


def test_a_missing_lean_runtime_is_not_blamed_on_the_route(tmp_path):
    with pytest.raises(TunerError, match="pip install tensorrt-lean") as caught:
        open_backend(version_compatible=True).build(models.dense(tmp_path / "model.onnx"), {}, [], tmp_path)
    assert not isinstance(caught.value, BuildError)


def test_the_real_runtime_refuses_a_cut_engine_and_our_allocator_is_one_of_its_kind(tmp_path):
    plan = open_backend().build(models.dense(tmp_path / "model.onnx"), {}, [], tmp_path).engine
    library = open_library(RTX, Settings())
    assert isinstance(_output_allocator(library.trt, {}, []), library.trt.IOutputAllocator)
    plan.write_bytes(plan.read_bytes()[:100])
    with pytest.raises(EngineError, match="TensorRT-RTX cannot load"):
        LoadedPlan(library, Settings(version_compatible=True)).deserialise(plan)


def test_the_command_line_builds_every_trait_at_once(tune, tmp_path):
    models.every_trait(tmp_path / "source" / "model.onnx")
    summary = tune(*BUILD_ONLY, *models.PROFILES_OF_EVERY_TRAIT)
    assert (summary["verdict"], summary["backend"], summary["speedup"]) == ("built", "tensorrt-rtx", None)
    assert (tmp_path / "model.plan").read_bytes().startswith(PLAN_START)


def test_the_command_line_builds_fp16_and_int8_regions(tune, tmp_path):
    model = models.two_regions(tmp_path / "source" / "model.onnx")
    route = "--setBuildRoute=-precision:up.*=fp16 -precision:down.*=int8"
    summary = tune(*BUILD_ONLY, route, "--shapes=x:8x64", "--saveModel=mixed.onnx")
    assert summary["verdict"] == "built" and (tmp_path / "model.plan").read_bytes().startswith(PLAN_START)
    operators = {operator.op_type for operator in onnx.load(tmp_path / "mixed.onnx").graph.node}
    assert {"Cast", "QuantizeLinear", "DequantizeLinear"} <= operators
    inspection = open_backend(no_tf32=True).inspect(tmp_path / "mixed.onnx", read_interface(model))
    assert inspection.interface == read_interface(model) and inspection.reduced_precision
