"""Small networks of the usual kinds, wide enough for tensor cores, and spelled as PyTorch exports them."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from tests.tuner.backends.ort.models import Net
from tests.tuner.precision import steps
from tuner.precision.calibrated_model import CalibratedModel, Target
from tuner.precision.conversion import write_for_hint, write_model
from tuner.precision.region import KEEP


def _dense(net, x, name, inputs, outputs, has_bias=True):
    product = net.node("MatMul", x, net.weight(inputs, outputs), name=f"{name}/MatMul")
    return net.node("Add", net.weight(outputs), product, name=f"{name}/Add") if has_bias else product


def _heads(net, x, count, size, order=(0, 2, 1, 3)):
    return net.node("Transpose", net.node("Reshape", x, net.constant([0, 0, count, size], np.int64)), perm=order)


def _attend(net, name, query, key, value, bias, count, size):
    """`key` is transposed already."""
    scores = net.node("Div", net.node("MatMul", query, key, name=f"{name}/scores"), net.constant(np.sqrt(size)))
    if bias:
        scores = net.node("Add", scores, bias)
    mixed = net.node("MatMul", net.node("Softmax", scores, axis=-1), value, name=f"{name}/mix")
    mixed = net.node("Transpose", mixed, perm=[0, 2, 1, 3])
    return net.node("Reshape", mixed, net.constant([0, 0, count * size], np.int64))


def _bias_of(net, mask):
    rows = net.node("Unsqueeze", mask, net.constant([1, 2], np.int64))
    hidden = net.node("Sub", net.constant(1), net.node("Cast", rows, to=TensorProto.FLOAT))
    return net.node("Mul", hidden, net.constant(-10000))


def encoder(path, layers=1, heads=2, head_size=32, length="length", is_masked=True, outlier=1.0):
    """As BERT. `outlier` is the gain of a few channels of each normalisation and value, as in trained models."""
    net, width = Net(), heads * head_size
    gains = np.ones(width)
    gains[::29] = outlier

    def normalise(x):
        return net.node("LayerNormalization", x, net.constant(gains), net.weight(width))

    def reading_outliers(x, name, outputs):
        # Training leaves small weights on the channels that are large.
        weight = net.random.normal(size=(width, outputs)) / np.sqrt(width) / gains[:, None]
        if name.endswith("value"):
            weight *= gains
        product = net.node("MatMul", x, net.constant(weight), name=f"{name}/MatMul")
        return net.node("Add", net.weight(outputs), product, name=f"{name}/Add")

    bias = _bias_of(net, "mask") if is_masked else None
    x = normalise("x")
    for layer in range(layers):
        name = f"/layer.{layer}"
        query, key, value = (reading_outliers(x, f"{name}/{role}", width) for role in ("query", "key", "value"))
        query, value = _heads(net, query, heads, head_size), _heads(net, value, heads, head_size)
        key = _heads(net, key, heads, head_size, (0, 2, 3, 1))
        mixed = _attend(net, name, query, key, value, bias, heads, head_size)
        x = normalise(net.node("Add", reading_outliers(mixed, f"{name}/output", width), x))
        wide = reading_outliers(x, f"{name}/up", 4 * width)
        gate = net.node("Add", net.node("Erf", net.node("Div", wide, net.constant(np.sqrt(2)))), net.constant(1))
        gelu = net.node("Mul", net.node("Mul", wide, gate), net.constant(0.5))
        x = normalise(net.node("Add", _dense(net, gelu, f"{name}/down", 4 * width, width), x))
    net.nodes[-1].output[0] = "y"
    inputs = {"x": [1, length, width]}
    if is_masked:
        inputs["mask"] = (TensorProto.INT64, [1, length])
    return net.save(path, inputs, {"y": [1, length, width]})


def old_attention(folder):
    """As BERT was exported in opset 11. The heads' rank cannot be inferred, so an upgrade flattens the scores."""
    text = """g (float[1,length,64] x, int64[1,length] mask) => (float[1,length,64] y) {
        one = Constant<value = float {1}>()  root = Constant<value = float {5.66}>()
        lowest = Constant<value = float {-3.4e38}>()  heads = Constant<value = int64[2] {2, 32}>()
        rows = Unsqueeze<axes = [1, 2]>(mask)  shown = Cast<to = 1>(rows)  hidden = Sub(one, shown)
        bias = Mul(hidden, lowest)  tokens = Shape(mask)  split = Concat<axis = 0>(tokens, heads)  merged = Shape(x)
        q0 = MatMul(x, wq)  q1 = Reshape(q0, split)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
        k0 = MatMul(x, wk)  k1 = Reshape(k0, split)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
        v0 = MatMul(x, wv)  v1 = Reshape(v0, split)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
        scores = MatMul(q, k)  scaled = Div(scores, root)  masked = Add(scaled, bias)  a = Softmax<axis = 3>(masked)
        m = MatMul(a, v)  t = Transpose<perm = [0, 2, 1, 3]>(m)  r = Reshape(t, merged)  y = MatMul(r, wo) }"""
    return steps.parsed(folder, text, 11, **dict.fromkeys(("wq", "wk", "wv", "wo"), (64, 64)))


def decoder(path, length=32, past=32, heads=2, head_size=64):
    """One block as Llama's: RMS normalisation, rotary positions, a causal mask, a cache and a gated feed-forward."""
    net, width = Net(), heads * head_size

    def normalise(x):
        mean = net.node("ReduceMean", net.node("Pow", x, net.constant(2)), axes=[-1])
        scale = net.node("Div", net.constant(1), net.node("Sqrt", net.node("Add", mean, net.constant(1e-5))))
        return net.node("Mul", net.constant(net.random.uniform(0.5, 1.5, width)), net.node("Mul", x, scale))

    def rotate(x):
        angles = np.outer(np.arange(past, past + length), np.tile(0.7 ** np.arange(head_size // 2), 2))
        first, second = (
            net.node("Slice", x, *(net.constant([at], np.int64) for at in (start, start + head_size // 2, 3)))
            for start in (0, head_size // 2)
        )
        turned = net.node("Concat", net.node("Neg", second), first, axis=-1)
        along = net.node("Mul", x, net.constant(np.cos(angles)))
        return net.node("Add", along, net.node("Mul", turned, net.constant(np.sin(angles))))

    def dense(x, name, inputs=width, outputs=width):
        return _dense(net, x, f"/layer.0/{name}", inputs, outputs, has_bias=False)

    x = normalise("x")
    query, key, value = (_heads(net, dense(x, role), heads, head_size) for role in ("query", "key", "value"))
    keys = net.node("Concat", "past_keys", rotate(key), axis=2, output="keys")
    values = net.node("Concat", "past_values", value, axis=2, output="values")
    causal = net.constant(np.where(np.tri(length, past + length, past), 0, -10000)[None, None])
    keys = net.node("Transpose", keys, perm=[0, 1, 3, 2])
    mixed = _attend(net, "/layer.0", rotate(query), keys, values, causal, heads, head_size)
    skip = net.node("Add", "x", dense(mixed, "output"))
    x = normalise(skip)
    gate = dense(x, "gate", outputs=2 * width)
    gated = net.node("Mul", net.node("Mul", gate, net.node("Sigmoid", gate)), dense(x, "up", outputs=2 * width))
    net.node("Add", skip, dense(gated, "down", inputs=2 * width), output="y")
    rows, before, after = [1, length, width], [1, heads, past, head_size], [1, heads, past + length, head_size]
    inputs = {"x": rows, "past_keys": before, "past_values": before}
    return net.save(path, inputs, {"y": rows, "keys": after, "values": after})


def residual_cnn(path, blocks=2, channels=32, has_decoder=False):
    """As ResNet. With `has_decoder` it ends as a U-Net does, in a transposed convolution and not a classifier."""
    net = Net()

    def convolve(x, name, inputs, outputs, side):
        weight, bias = net.weight(outputs, inputs, side, side), net.weight(outputs)
        return net.node("Conv", x, weight, bias, pads=[side // 2] * 4, name=f"{name}/Conv")

    x = net.node("Relu", convolve("x", "/stem", 3, channels, 3))
    x = net.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    for block in range(blocks):
        inner = net.node("Relu", convolve(x, f"/block.{block}/first", channels, channels, 3))
        x = net.node("Relu", net.node("Add", convolve(inner, f"/block.{block}/second", channels, channels, 1), x))
    if has_decoder:
        weight = net.weight(channels, channels, 2, 2)
        x = net.node("Relu", net.node("ConvTranspose", x, weight, strides=[2, 2], name="/up/ConvTranspose"))
        net.node("Identity", convolve(x, "/last", channels, channels, 3), output="y")
        return net.save(path, {"x": [2, 3, 32, 32]}, {"y": [2, channels, 32, 32]})
    pooled = net.node("Flatten", net.node("GlobalAveragePool", x))
    net.node("Gemm", pooled, net.weight(32, channels), net.weight(32), transB=1, output="y", name="/head/Gemm")
    return net.save(path, {"x": [2, 3, 32, 32]}, {"y": [2, 32]})


def trained_cnn(path, opset=13, channels=32):
    """As PyTorch exports quantisation-aware training: Q/DQ on each input, and on each weight, which is still float."""
    zeros = ", ".join("0" * channels)
    text = f"""g (float[2,{channels},16,16] x) => (float[2,{channels}] y) {{
        zero = Constant<value = int8 {{0}}>()  zeros = Constant<value = int8[{channels}] {{{zeros}}}>()
        xq = QuantizeLinear(x, step, zero)  xd = DequantizeLinear(xq, step, zero)
        wq = QuantizeLinear<axis = 0>(w, steps, zeros)  wd = DequantizeLinear<axis = 0>(wq, steps, zeros)
        [first] a = Conv<pads = [1, 1, 1, 1]>(xd, wd, bias)  gate = Sigmoid(a)  b = Mul(a, gate)
        bq = QuantizeLinear(b, step, zero)  bd = DequantizeLinear(bq, step, zero)
        [second] c = Conv<pads = [1, 1, 1, 1]>(bd, wd, bias)  d = Add(c, xd)  e = Relu(d)
        f = GlobalAveragePool(e)  h = Flatten(f)
        hq = QuantizeLinear(h, step, zero)  hd = DequantizeLinear(hq, step, zero)
        vq = QuantizeLinear<axis = 0>(v, steps, zeros)  vd = DequantizeLinear<axis = 0>(vq, steps, zeros)
        vt = Transpose<perm = [1, 0]>(vd)  [head] y = MatMul(hd, vt) }}"""
    random = np.random.default_rng(0)
    weights = {"w": random.normal(0, 0.05, (channels, channels, 3, 3)), "v": random.normal(0, 0.05, (channels,) * 2)}
    scales = {"step": np.array(0.04), "steps": random.uniform(1e-3, 2e-3, channels)}
    return steps.parsed(path.parent, text, opset, bias=(channels,), **weights, **scales)


def samples(model, length=32, count=4):
    """`length` is that of any dynamic axis."""
    random, drawn = np.random.default_rng(1), []
    for _ in range(count):
        sample = {}
        for value in onnx.load(model, load_external_data=False).graph.input:
            shape = [dim.dim_value or length for dim in value.type.tensor_type.shape.dim]
            if value.name == "mask":
                sample[value.name] = np.ones(shape, np.int64)
            else:
                sample[value.name] = random.normal(size=shape).astype(np.float32)
        drawn.append(sample)
    return drawn


def shapes(sample):
    return {name: array.shape for name, array in sample.items()}


class Converter:
    """Calibrates a model once for TensorRT, and then writes it in any route, each in a new folder beside it."""

    def __init__(self, model, formats, samples, profiles=()):
        self.model = model
        self.folder = self._new_folder()
        regions = steps.listing(model, steps.TRT)
        self.calibrated = CalibratedModel(
            regions, [name for name in formats if name != KEEP], samples.copy, self.folder, Target(profiles)
        )
        self.regions = regions.regions

    def in_turn(self, values):
        """The route in which the listed regions get these values in turn."""
        listed = [name for name, region in self.regions.items() if region.is_listed]
        return dict(zip(listed, itertools.cycle(values)))

    def region_of(self, node):
        """The part that holds this node alone."""
        return next(name for name, region in self.regions.items() if region.nodes == (node,))

    def write(self, route):
        return write_model(self.model, self.folder, steps.TRT, route, self._new_folder())

    def write_for_hint(self, route):
        return write_for_hint(self.folder, steps.TRT, route, self._new_folder())

    def _new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.model.parent))


def converted(model, values, samples):
    """The model for TensorRT. Its regions get the values in turn."""
    converter = Converter(model, values, samples)
    return converter.write(converter.in_turn(values))
