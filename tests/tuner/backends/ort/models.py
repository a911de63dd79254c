"""Small models for the tests of the ONNX Runtime back end and of precision regions."""

from itertools import count
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
"""Real CNN structures with constant weights, which the onnx package ships."""


class Net:
    """Builds a graph a node at a time. Nodes have no names unless given one."""

    def __init__(self, prefix="t"):
        self.nodes, self.weights, self.random = [], [], np.random.default_rng(0)
        self._names = (f"{prefix}{number}" for number in count())

    def constant(self, value, dtype=np.float32):
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), next(self._names)))
        return self.weights[-1].name

    def weight(self, *shape):
        inputs = np.prod(shape[1:]) if len(shape) > 2 else shape[0]
        return self.constant(self.random.normal(size=shape) / np.sqrt(inputs))

    def node(self, kind, *inputs, output=None, **attributes):
        self.nodes.append(helper.make_node(kind, inputs, [output or next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def conv(self, x, inputs, outputs, side=3, group=1):
        weight = self.weight(outputs, inputs // group, side, side)
        return self.node("Conv", x, weight, self.weight(outputs), pads=[side // 2] * 4, group=group)

    def graph(self, inputs, outputs):
        """Both map names to float32 shapes, or to (type, shape)."""
        return helper.make_graph(self.nodes, "net", _values(inputs), _values(outputs), self.weights)

    def save(self, path, inputs, outputs, opset=17, ir_version=9, **options):
        graph = self.graph(inputs, outputs)
        if ir_version < 4:
            graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in self.weights)
        model = helper.make_model(graph, ir_version=ir_version, opset_imports=[helper.make_opsetid("", opset)])
        onnx.save(model, path, **options)
        return path


def _values(specs):
    typed = {name: spec if isinstance(spec, tuple) else (TensorProto.FLOAT, spec) for name, spec in specs.items()}
    return [helper.make_tensor_value_info(name, *spec) for name, spec in typed.items()]


def chain(path, widths=(64,) * 5, **options):
    """Matrix products with a Relu between each two."""
    net, x = Net(), "x"
    for layer in range(len(widths) - 2):
        x = net.node("Relu", net.node("MatMul", x, net.weight(*widths[layer : layer + 2])))
    net.node("MatMul", x, net.weight(*widths[-2:]), output="y")
    return net.save(path, {"x": ["batch", widths[0]]}, {"y": ["batch", widths[-1]]}, **options)


def transformer(path, layers=2, named=True, **options):
    net, x, width = Net(), "x", 32

    def dense(x, module, inputs=width, outputs=width):
        name = f"/encoder/layer.{layer}/{module}/MatMul" if named else None
        return net.node("Add", net.node("MatMul", x, net.weight(inputs, outputs), name=name), net.weight(outputs))

    def normalise(x):
        centred = net.node("Sub", x, net.node("ReduceMean", x, axes=[-1]))
        variance = net.node("ReduceMean", net.node("Pow", centred, net.constant(2)), axes=[-1])
        scaled = net.node("Div", centred, net.node("Sqrt", net.node("Add", variance, net.constant(1e-12))))
        return net.node("Add", net.node("Mul", scaled, net.constant(np.ones(width))), net.weight(width))

    for layer in range(layers):  # noqa: B007
        query, key, value = (dense(x, f"attention/self/{role}") for role in ("query", "key", "value"))
        scores = net.node("Div", net.node("MatMul", query, net.node("Transpose", key, perm=[0, 2, 1])), net.constant(6))
        mixed = net.node("MatMul", net.node("Softmax", scores, axis=2), value)
        x = normalise(net.node("Add", dense(mixed, "attention/output/dense"), x))
        wide = dense(x, "intermediate/dense", outputs=4 * width)
        gate = net.node("Add", net.node("Erf", net.node("Div", wide, net.constant(np.sqrt(2)))), net.constant(1))
        gelu = net.node("Mul", net.node("Mul", wide, gate), net.constant(0.5))
        x = normalise(net.node("Add", dense(gelu, "output/dense", inputs=4 * width), x))
    net.node("Identity", x, output="y")
    return net.save(path, {"x": ["batch", 8, width]}, {"y": ["batch", 8, width]}, **options)


def encoder(path, layers=2, **options):
    """Embeddings and masked attention with four heads, spelled as PyTorch exports BERT."""
    net, width = Net(), 32

    def dense(x, name, inputs=width, outputs=width):
        return net.node("Add", net.weight(outputs), net.node("MatMul", x, net.weight(inputs, outputs), name=name))

    def normalise(x):
        return net.node("LayerNormalization", x, net.constant(np.ones(width)), net.weight(width))

    def heads(x, order):
        return net.node("Transpose", net.node("Reshape", x, net.constant([0, 0, 4, 8], np.int64)), perm=order)

    mask = "mask"
    for axis in (1, 2):
        mask = net.node("Unsqueeze", mask, net.constant([axis], np.int64))
    hidden = net.node("Sub", net.constant(1), net.node("Cast", mask, to=TensorProto.FLOAT))
    bias = net.node("Mul", hidden, net.constant(-10000))
    x = normalise(net.node("Gather", net.weight(50, width), "ids"))
    for layer in range(layers):
        query, key, value = (dense(x, f"/layer.{layer}/{role}/MatMul") for role in ("query", "key", "value"))
        scores = net.node("MatMul", heads(query, [0, 2, 1, 3]), heads(key, [0, 2, 3, 1]), name=f"/layer.{layer}/scores")
        scores = net.node("Add", net.node("Div", scores, net.constant(np.sqrt(8))), bias)
        mixed = net.node("MatMul", net.node("Softmax", scores, axis=3), heads(value, [0, 2, 1, 3]))
        mixed = net.node("Transpose", mixed, perm=[0, 2, 1, 3])
        mixed = net.node("Reshape", mixed, net.constant([0, 0, width], np.int64))
        x = normalise(net.node("Add", dense(mixed, f"/layer.{layer}/output/MatMul"), x))
        wide = net.node("Relu", dense(x, f"/layer.{layer}/up/MatMul", outputs=2 * width))
        x = normalise(net.node("Add", dense(wide, f"/layer.{layer}/down/MatMul", inputs=2 * width), x))
    net.nodes[-1].output[0] = "y"
    tokens = (TensorProto.INT64, ["batch", "length"])
    return net.save(path, {"ids": tokens, "mask": tokens}, {"y": ["batch", "length", width]}, **options)


def tokens():
    """For the encoder: padded on the left, in the middle, on the right, and not at all."""
    mask = np.array([[0, 0, 1, 1, 1], [1, 0, 0, 1, 1], [1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
    return {"ids": np.random.default_rng(1).integers(0, 50, mask.shape), "mask": mask}


def parsed(path, text):
    """From a graph in ONNX's text form."""
    opsets = '["" : 18, "ai.onnx.ml" : 3, "example" : 1]'
    onnx.save(onnx.parser.parse_model(f"<ir_version: 9, opset_import: {opsets}> {text}"), path)
    return path


def residual(path, blocks=6, channels=16, **options):
    """A stem with batch normalisation and pooling, blocks of two convolutions, and a classifier."""
    net = Net()
    statistics = [net.constant(net.random.uniform(0.5, 1.5, channels)) for _ in range(4)]
    x = net.node("Relu", net.node("BatchNormalization", net.conv("x", 3, channels), *statistics))
    x = net.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    for _ in range(blocks):
        inner = net.conv(net.node("Relu", net.conv(x, channels, channels, group=2)), channels, channels, side=1)
        x = net.node("Relu", net.node("Add", inner, x))
    pooled = net.node("Flatten", net.node("GlobalAveragePool", x))
    net.node("Gemm", pooled, net.weight(10, channels), net.weight(10), transB=1, output="y")
    return net.save(path, {"x": ["batch", 3, 16, 16]}, {"y": ["batch", 10]}, **options)


def samples(model, number=4):
    declared = onnx.load(model, load_external_data=False).graph.input[0].type.tensor_type
    shape = [dim.dim_value or 2 for dim in declared.shape.dim]
    dtype = np.float16 if declared.elem_type == onnx.TensorProto.FLOAT16 else np.float32
    random = np.random.default_rng(1)
    return [{"x": random.normal(size=shape).astype(dtype)} for _ in range(number)]


def operators(model):
    return [node.op_type for node in onnx.load(model, load_external_data=False).graph.node]


EXTERNAL = {"save_as_external_data": True, "location": "weights.data", "size_threshold": 0}
