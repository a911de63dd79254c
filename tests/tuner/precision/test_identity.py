"""Regions across exports."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import listed, listing
from tuner.store.region_names import current_names


def encoder(path, as_gemm, layers=4, inner=64):
    """As the older exporter writes it, or with each dense layer as a Gemm on rows, on weights of its own seed."""
    net, x = models.Net("new" if as_gemm else "old"), "x"
    net.random = np.random.default_rng(as_gemm)

    def dense(x, module, inputs=32, outputs=32):
        if not as_gemm:
            product = net.node("MatMul", x, net.weight(inputs, outputs), name=f"/layer.{layer}/{module}/MatMul")
            return net.node("Add", product, net.weight(outputs))
        net.weight(outputs, inputs)
        net.weights[-1].name = weight = f"blocks.{layer}.{module.replace('/', '.')}_proj.weight"
        rows = net.node("Reshape", x, net.constant([8, inputs], np.int64))
        product = net.node("Gemm", rows, weight, net.weight(outputs), transB=1)
        return net.node("Reshape", product, net.constant([1, 8, outputs], np.int64))

    for layer in range(layers):  # noqa: B007
        mixed = net.node("Sum", *(dense(x, f"attention/{role}") for role in "qkv"))
        x = dense(net.node("Relu", dense(mixed, "up", outputs=inner)), "down", inputs=inner)
    return net.save(path, {"x": [1, 8, 32]}, {x: [1, 8, 32]})


def signatures(model):
    return {name: region.signature for name, region in listed(model).items()}


def test_a_region_is_found_again_after_another_export_with_other_weights(tmp_path):
    old, new = (encoder(tmp_path / f"{as_gemm}.onnx", as_gemm) for as_gemm in (False, True))
    names = current_names(signatures(old), list(listing(new).regions.values()))
    assert list(names.values()) == list(listed(new))
    assert names["-precision:up:0_1"] == "-precision:up_proj:0_1"
    assert len(set(signatures(old).values())) == len(names)


def test_a_region_whose_operators_changed_is_not_taken_for_the_old_one(tmp_path):
    old, new = encoder(tmp_path / "a.onnx", False), encoder(tmp_path / "b.onnx", False, inner=96)
    names = current_names(signatures(old), list(listing(new).regions.values()))
    assert all(now == (name if "attention" in name else None) for name, now in names.items())


@pytest.mark.filterwarnings("ignore")
def test_both_of_pytorchs_exporters_give_the_same_regions(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    nn = torch.nn

    def network():
        stem = [layer for inputs in (3, 16, 16) for layer in (nn.Conv2d(inputs, 16, 3), nn.BatchNorm2d(16), nn.ReLU())]
        dense = [layer for _ in range(4) for layer in (nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))]
        return nn.Sequential(*stem, nn.Flatten(2), *dense).eval()

    for dynamo in (False, True):
        torch.onnx.export(network(), (torch.ones(1, 3, 10, 10),), tmp_path / f"{dynamo}.onnx", dynamo=dynamo)
    old, new = (list(signatures(tmp_path / f"{dynamo}.onnx").values()) for dynamo in (False, True))
    assert old == new


def test_names_come_from_node_metadata_where_nodes_and_weights_have_only_numbers(tmp_path):
    model = onnx.load(models.chain(tmp_path / "m.onnx", (8, 16, 8), ir_version=10))
    for node, module in zip(model.graph.node, ("mlp.up", "mlp.act", "mlp.down"), strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(["", "mlp", module, "linear"]))
    onnx.save(model, tmp_path / "m.onnx")
    assert list(listed(tmp_path / "m.onnx")) == ["-precision:mlp.up", "-precision:mlp.down"]


def test_the_parent_can_read_regions_without_onnx():
    code = "import sys, tuner.precision.region; assert not {'onnx', 'onnx_ir', 'onnxruntime'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
