"""Layers and identities. The JSON here is ours, in the formats of NVIDIA's published inspector output."""

import json

import pytest

from tests.tuner.backends.trt import models
from tuner.backends.protocol import Layer
from tuner.backends.trt.inspector import kernels, read_layers, timed_layers
from tuner.core.files import sha256
from tuner.graph.ir_model import open_graph

INPUTS = models.dense_sample()[0]


def tensor(name, **changes):
    return {"Name": name, "Dimensions": [1, 8], "Strides": [8, 1], "Datatype": "Float", "Format": "(Linear)"} | changes


def engine(suffix="myl0", **changes):
    """A policy layer, a library's kernel in the older format, and a generated one in that of 11.3."""
    layers = [
        {"Name": f"__mye9_{suffix}", "LayerType": "custom_layer", "Outputs": [], "TacticName": "", "Metadata": ""},
        {
            "Name": "conv + act",
            "LayerType": "CaskConvolution",
            "Inputs": [{"Name": "x", "Location": "Device", "Dimensions": [1, 8], "Format/Datatype": "Float"}],
            "Outputs": [tensor(f"h_{suffix}")],
            "Weights": {"Type": "Float", "Count": 64},
            "TacticValue": "0x12",
            "Metadata": "[ONNX Layer: /up[0]/conv]\x1e[ONNX Layer: act]",
        },
        {
            "Name": f"__myl_MulSum_{suffix}_2",
            "LayerType": "kgen",
            "Inputs": [tensor(f"h_{suffix}")],
            "Constants": [tensor(f"__mye61dconst_{suffix}")],
            "Outputs": [tensor("y")],
            "TacticName": "__myl_MulSum_0xab",
            "StreamId": 0,
            "Metadata": "[ONNX Layer: a]\x1f[ONNX Layer: b]\x1f[ONNX Layer: a]",
        }
        | changes,
    ]
    return read_layers(json.dumps({"Layers": layers, "Bindings": ["x", "y"]}))


def test_layers_have_their_nodes_tactics_and_median_times():
    runs = [{"conv + act": time, "__myl_MulSum_myl0_2": 0.5} for time in (1.0, 9.0, 2.0)]
    assert timed_layers(engine(), runs, profiles=1) == [
        Layer((), "custom_layer"),
        Layer(("/up[0]/conv", "act"), "CaskConvolution", "0x12", 2.0),
        Layer(("a", "b"), "kgen", "__myl_MulSum_0xab", 0.5),
    ]


def test_names_are_no_part_of_the_kernels():
    assert kernels(engine()) == kernels(engine("myl4")) is not None


@pytest.mark.parametrize(
    "change",
    [
        {"TacticName": "__myl_MulSum_0xcd"},
        {"LayerType": "gemm"},
        {"StreamId": 1},
        {"Outputs": [tensor("y", Datatype="Half")]},
        {"Outputs": [tensor("y", Strides=[1, 1])]},
        {"Inputs": [tensor("x")]},
    ],
)
def test_any_other_difference_is(change):
    assert kernels(engine(**change)) not in (None, kernels(engine()))


@pytest.mark.parametrize("change", [{"TacticName": ""}, {"LayerType": "Myelin"}, {"Name": "{ForeignNode[a...b]}"}])
def test_one_opaque_layer_leaves_the_kernels_unknown(change):
    assert kernels(engine(**change)) is None


@pytest.mark.parametrize("text", [None, "", "[]", '{"Layers": [1]}', '{"Layers": []}', '{"Layers": ["a + b"]}', "{"])
def test_text_that_says_too_little_leaves_the_kernels_unknown(text):
    assert kernels(read_layers(text)) is None


def test_a_route_that_changes_no_kernel_has_the_defaults_identity_in_other_bytes(build, device):
    device.scenario.effects = {"-reshape_ppg=off": {"time": 0.9}}
    default, inert, changed = build(), build("-copy_ppg=off"), build("-reshape_ppg=off")
    assert default.identity == inert.identity != changed.identity
    assert sha256(default.engine) != sha256(inert.engine)


def test_an_identity_from_the_inspector_does_not_claim_to_cover_the_code(build, device):
    device.scenario.effects = {"-mha_fusion:v2:bmm2_acc=2": {"unlisted": True}}
    default, other = build(), build("-mha_fusion:v2:bmm2_acc=2")
    assert default.identity == other.identity and other.may_hide_code


def test_other_weights_profiles_or_flags_give_another_identity(build, tmp_path):
    case = models.Case(models.dense(tmp_path / "m.onnx", "batch", external=True), [], [models.BATCHES])
    identities = [build(case=case).identity, build("-builder:tf32=off", case).identity]
    case.profiles = [{"x": models.Bounds((1, 16), (2, 16), (8, 16))}]
    identities.append(build(case=case).identity)
    (tmp_path / "weights.bin").write_bytes((-models.WEIGHTS).tobytes())
    identities.append(build(case=case).identity)
    assert len(set(identities)) == 4


@pytest.mark.parametrize("scenario", [{"inspector": "opaque"}, {"inspector": "junk"}, {"memory": 0}])
def test_where_the_inspector_cannot_vouch_the_identity_is_the_plans_hash(build, device, scenario):
    device.reset(**scenario)
    built = build()
    assert built.identity == sha256(built.engine) and not device.leaks()


def test_a_profile_shows_what_a_route_fused_differently(backend, build, device):
    device.scenario.effects = {"-copy_ppg=off": {"unfused": True, "time": 1.5}}
    default, changed = (backend().profile(build(route).engine, None, INPUTS, 3) for route in ("", "-copy_ppg=off"))
    assert [(layer.nodes, layer.time_ms) for layer in default] == [(("dense", "relu"), 1)]
    assert [(layer.nodes, layer.time_ms) for layer in changed] == [(("dense",), 1), (("relu",), 0.5)]
    assert not device.leaks()


def test_nodes_with_no_name_get_the_names_that_regions_and_parts_know_them_by(backend, build, tmp_path):
    rows = ("float32", [4, 16])
    nodes = [models.node("MatMul", ["x", "w"], ["h"]), models.node("Tanh", ["h"], ["y"])]
    model = models.save(tmp_path / "unnamed.onnx", nodes, {"x": rows}, {"y": rows}, {"w": models.WEIGHTS})
    layers = backend().profile(build(case=models.Case(model, [])).engine, model, INPUTS, 1)
    assert [layer.nodes for layer in layers] == [(node.name,) for node in open_graph(model).graph]


def test_only_the_optimisation_profile_that_ran_is_listed(backend, build, tmp_path):
    case = models.CASES["two-profiles"](tmp_path / "m.onnx")
    assert len(backend().profile(build(case=case).engine, case.model, case.samples[1][0], 2)) == 1


def test_the_profiler_alone_serves_where_the_inspector_does_not(backend, build, device):
    device.scenario.inspector = "junk"
    (layer,) = backend().profile(build().engine, None, INPUTS, 2)
    assert (layer.nodes, layer.time_ms) == ((), 1) and "MatMRelu" in layer.kind
