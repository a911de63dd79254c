"""The real TensorRT-RTX parser and builder, which need no GPU."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.standins.trt_setup import unbind_polygraphy
from tests.tuner.trt import models
from tests.tuner.trt.commands import tune
from tests.tuner.trt.models import node
from tuner.backends.trt.backend import TensorRtRtxBackend
from tuner.errors import BuildError, TunerError
from tuner.model import read_interface
from tuner.settings import Settings
from tuner.tensors import Interface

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


def test_an_operator_of_a_standard_plugin_is_accepted_and_an_unknown_one_is_not(tmp_path):
    attributes = {"output_height": 2, "output_width": 2, "sampling_ratio": 0, "spatial_scale": 1.0, "mode": 1}
    inputs = {"x": ("float32", [1, 3, 8, 8]), "boxes": ("float32", [2, 4]), "images": ("int32", [2])}
    nodes = [node("ROIAlign_TRT", list(inputs), ["y"], coordinate_transformation_mode=1, **attributes)]
    model = models.save(tmp_path / "plugin.onnx", nodes, inputs, {"y": ("float32", [2, 3, 2, 2])})
    assert open_backend().inspect(model, read_interface(model)).interface.outputs[0].dims == (2, 3, 2, 2)
    with pytest.raises(TunerError, match=r"Unheard node 'only'.*--staticPlugins"):
        open_backend().inspect(models.single(tmp_path / "unknown.onnx", "Unheard"), Interface((), ()))


def test_the_command_line_builds_every_trait_at_once(tmp_path):
    nodes = [
        node("MatMul", ["x", "w"], ["product"]),
        node("Add", ["brain", "brain"], ["brains"]),
        node("Not", ["in:0"], ["negated"]),
        node("Add", ["ids", "ids"], ["doubled"]),
        node("Mul", ["product", "scale"], ["y"]),
        node("Reshape", ["flat", "shape"], ["folded"]),
    ]
    brain, mask, ids = (ml_dtypes.bfloat16, [2]), ("bool", [2]), ("int64", [2])
    inputs = {"x": ("float32", ["batch", 16]), "brain": brain, "in:0": mask, "ids": ids, "scale": ("float32", [])}
    inputs |= {"flat": ("float32", [12]), "shape": ("int64", [2])}
    outputs = {"y": inputs["x"], "brains": brain, "negated": mask, "doubled": ids, "folded": ("float32", ["a", "b"])}
    models.save(tmp_path / "source" / "model.onnx", nodes, inputs, outputs, {"w": models.WEIGHTS}, external=True)
    profiles = [
        *("--profile=0", "--minShapes=x:1x16,shape:3x4", "--maxShapes=x:8x16,shape:3x4"),
        *("--profile=1", "--optShapes=x:64x16,shape:2x6"),
    ]
    summary = tune(tmp_path, None, *BUILD_ONLY, *profiles, "--memPoolSize=workspace:512", "--stronglyTyped")
    assert (summary["verdict"], summary["backend"], summary["speedup"]) == ("built", "tensorrt-rtx", None)
    assert (tmp_path / "model.plan").read_bytes().startswith(PLAN_START)


def test_the_command_line_builds_fp16_and_int8_regions(tmp_path):
    random = np.random.default_rng(0)
    weights = {"a": random.normal(size=(64, 128)), "b": random.normal(size=(128, 64))}
    nodes = [
        node("MatMul", ["x", "a"], ["h"], "/up/MatMul"),
        node("Relu", ["h"], ["r"]),
        node("MatMul", ["r", "b"], ["y"], "/down/MatMul"),
    ]
    tensor = ("float32", ["batch", 64])
    weights = {name: array.astype(np.float32) for name, array in weights.items()}
    model = models.save(tmp_path / "source" / "model.onnx", nodes, {"x": tensor}, {"y": tensor}, weights)
    route = "--setBuildRoute=-precision:up.*=fp16 -precision:down.*=int8"
    summary = tune(tmp_path, None, *BUILD_ONLY, route, "--shapes=x:8x64", "--saveModel=mixed.onnx")
    assert summary["verdict"] == "built" and (tmp_path / "model.plan").read_bytes().startswith(PLAN_START)
    operators = {operator.op_type for operator in onnx.load(tmp_path / "mixed.onnx").graph.node}
    assert {"Cast", "QuantizeLinear", "DequantizeLinear"} <= operators
    inspection = open_backend(no_tf32=True).inspect(tmp_path / "mixed.onnx", read_interface(model))
    assert inspection.interface == read_interface(model) and inspection.reduced_precision
