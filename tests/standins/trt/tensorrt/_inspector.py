"""The inspector, in the format of NVIDIA's published output for 11.3. Names differ from one build to the next."""

import hashlib
import json

from simulated_gpu import DEVICE

from tensorrt._base import Bound
from tensorrt._builder import RENAMES_CODE, SPLITS_REDUCTIONS, TACTIC_TOKENS

_FUSED_INTO_THE_LAST = ("Relu", "Add", "Sigmoid")
_LIBRARY_KINDS = {"MatMul": "gemm", "Conv": "correlation"}
_KERNELS_OF_A_SPLIT_SOFTMAX = 4


def layers_of(header, profile):
    """An effect of a route shows in the tactic of the first layer, or with `unfused` in what is fused."""
    groups, tokens = [], header["kernels"]
    may_fuse = not any(effect.get("unfused") for effect in header["effects"])
    for name, operator in header["nodes"]:
        if may_fuse and groups and operator in _FUSED_INTO_THE_LAST:
            groups[-1].append((name, operator))
        elif operator == "Softmax" and SPLITS_REDUCTIONS in tokens:
            groups += [[(name, operator)] for _ in range(_KERNELS_OF_A_SPLIT_SOFTMAX)]
        else:
            groups.append([(name, operator)])

    def choices(index, kind):
        own = [RENAMES_CODE] if kind == "kgen" else TACTIC_TOKENS
        found = [token for token in tokens if token in own]
        if index == 0:
            found += header.get("listed", [])
        return found if kind == "kgen" else [*found, header.get("luck", 0)]

    def tensor(index):
        name = f"__myln_k_arg__{header['build']}_{index}_myl{profile}"
        return {"Name": name, "Dimensions": [4, 16], "Strides": [16, 1], "Datatype": "Float"}

    def layer(index, group):
        stem = "__myl_" + "".join(operator[:4] for _, operator in group)
        kind = _LIBRARY_KINDS.get(group[0][1], "kgen")
        code = hashlib.md5(repr(choices(index, kind)).encode()).hexdigest()
        return {
            "Name": f"{stem}_{header['build']}_myl{profile}_{index}",
            "LayerType": kind,
            "Inputs": [tensor(index)],
            "Constants": [],
            "Outputs": [tensor(index + 1)],
            "TacticName": f"{stem}_0x{code}",
            "StreamId": 0,
            "Metadata": "\x1f".join(f"[ONNX Layer: {name}]" for name, _ in group),
        }

    if DEVICE.scenario.inspector == "opaque":
        return [{"Name": f"{{ForeignNode[{profile}]}}", "LayerType": "Myelin", "TacticValue": "0x0000000000000000"}]
    return [layer(index, group) for index, group in enumerate(groups)]


class EngineInspector(Bound):
    def __init__(self, engine):
        self._engine = engine

    def get_engine_information(self, format):
        assert format.name == "JSON"
        header = self._engine._header
        layers = [
            layer for index in range(self._engine.num_optimization_profiles) for layer in layers_of(header, index)
        ]
        if not header["settings"].get("profiling_verbosity", "").endswith("DETAILED"):
            layers = [layer["Name"] for layer in layers]
        text = json.dumps({"Layers": layers})
        return text[:-9] if DEVICE.scenario.inspector == "junk" else text
