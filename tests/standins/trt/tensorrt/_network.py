"""The ONNX parser and the network that it fills."""

import itertools

from tensorrt._base import Bound
from tensorrt._enums import DataType, LayerType

# By ONNX's element type. A float64 becomes a float32, with no warning.
_TYPES = {1: "FLOAT", 2: "UINT8", 3: "INT8", 6: "INT32", 7: "INT64", 9: "BOOL", 10: "HALF", 11: "FLOAT", 16: "BF16"}
_SHAPE_OPERANDS = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0}
_counter = itertools.count()


class ITensor(Bound):
    name = property(lambda self: self._facts["name"])
    dtype = property(lambda self: DataType[self._facts["dtype"]])
    shape = property(lambda self: tuple(self._facts["shape"]))
    is_shape_tensor = property(lambda self: self._facts["is_shape"])
    is_network_input = property(lambda self: self._facts["is_input"])

    def __init__(self, facts):
        self._facts = facts

    @property
    def allowed_formats(self):
        return self._facts["formats"]

    @allowed_formats.setter
    def allowed_formats(self, formats):
        self._facts["formats"] = formats


class IAttention(Bound):
    name = ""
    decomposable = False


class ILayer(Bound):
    num_outputs = property(lambda self: 1)
    type = property(lambda self: LayerType.ATTENTION_INPUT if self._attention else LayerType.SHUFFLE)

    def __init__(self, output, attention):
        self._output, self._attention = output, attention

    def get_output(self, index):
        return self._output


class IAttentionInputLayer(ILayer):
    attention = property(lambda self: self._attention)


class INetworkDefinition(Bound):
    name = ""
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))
    num_layers = property(lambda self: len(self._layers))

    def __init__(self, registry):
        self.name = f"Unnamed Network {next(_counter)}"
        self._registry, self._inputs, self._outputs, self._layers = registry, [], [], []
        self._nodes, self._aliases, self._attentions, self._debugged = [], {}, {}, []
        self._model, self._plugins, self._parser_is_alive = b"", [], False

    def get_input(self, index):
        return ITensor(self._inputs[index])

    def get_output(self, index):
        return ITensor(self._outputs[index])

    def get_layer(self, index):
        return ILayer(ITensor(self._layers[index]), self._attentions.get(self._layers[index]["name"]))

    def mark_debug(self, tensor):
        self._debugged.append(tensor.name)
        return True

    def mark_unfused_tensors_as_debug_tensors(self):
        self._debugged.append("*")
        return True


class ParserError(Bound):
    def __init__(self, description, operator="", node=""):
        self._description, self._operator, self._node = description, operator, node

    def desc(self):
        return self._description

    def node_operator(self):
        return self._operator

    def node(self):
        return 0

    def node_name(self):
        return self._node


class OnnxParser(Bound):
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, network, logger):
        self._network, self._logger, self._errors = network, logger, []
        network._parser_is_alive, network._parser_flags = True, {"NATIVE_INSTANCENORM"}

    def set_flag(self, flag):
        self._network._parser_flags.add(flag.name)

    def clear_flag(self, flag):
        self._network._parser_flags.discard(flag.name)

    def __del__(self):
        self._network._parser_is_alive = False

    def get_error(self, index):
        return self._errors[index]

    def get_used_vc_plugin_libraries(self):
        return ["libnvinfer_vc_plugin.so"]

    def parse_from_file(self, model):
        import onnx
        from google.protobuf.message import DecodeError

        if not isinstance(model, str):
            raise TypeError("parse_from_file(): incompatible function arguments")
        try:
            model = onnx.load(model, format="protobuf")
        except (OSError, DecodeError, onnx.checker.ValidationError):
            return self._error("Failed to parse ONNX model from file", False)
        for node in model.graph.node:
            if onnx.defs.has(node.op_type):
                continue
            if node.op_type not in self._network._registry._operators():
                reason = "Plugin not found, are the plugin name, version, and namespace correct?"
                self._errors.append(ParserError(reason, node.op_type, node.name))
                return False
            self._network._plugins.append(node.op_type)
            node.CopyFrom(onnx.helper.make_node("Add", [node.input[0]] * 2, node.output))
        self._fill(onnx.shape_inference.infer_shapes(model, data_prop=True))
        return True

    def _fill(self, model):
        graph, network = model.graph, self._network
        constants = {tensor.name for tensor in graph.initializer}
        shapes = {node.input[_SHAPE_OPERANDS[node.op_type]] for node in graph.node if node.op_type in _SHAPE_OPERANDS}
        from_data = set()
        for node in graph.node:
            if node.op_type == "NonZero" or from_data.intersection(node.input):
                from_data.update(node.output)

        def facts(value):
            tensor = value.type.tensor_type
            return {
                "name": value.name,
                "dtype": _TYPES.get(tensor.elem_type, "INT4"),
                "onnx_type": tensor.elem_type,
                "shape": [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim],
                "is_shape": value.name in shapes,
                "is_input": value in graph.input,
                "formats": 1,
                "from_data": value.name in from_data,
            }

        network._inputs = [facts(value) for value in graph.input if value.name not in constants]
        network._outputs = [facts(value) for value in graph.output]
        network._layers = [facts(value) for value in (*graph.value_info, *graph.output)]
        network._nodes = [(node.name or f"node_of_{node.output[0]}", node.op_type) for node in graph.node]
        for node in graph.node:
            if node.op_type == "Attention":
                network._attentions[node.output[0]] = attention = IAttention()
                attention.name = node.name
        scatters = [node for node in graph.node if node.op_type == "TensorScatter"]
        network._aliases = {node.output[0]: node.input[0] for node in scatters}
        network._model = model.SerializeToString()
