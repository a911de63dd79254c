"""The blocked layout (NCHWc) of float convolutions, whose block size the runtime takes from the CPU.

A graph that was saved in it runs with any other block size too, and gives wrong outputs with no error.
"""

import platform
from functools import cache
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from tuner.backends.ort.options import UNOPTIMISED
from tuner.backends.ort.session import NEVER_RUN, open_session
from tuner.core.errors import EngineError, TunerError
from tuner.graph.onnx_files import model_nodes
from tuner.graph.outline import read_outline

DOMAIN = "com.microsoft.nchwc"
_AVX_512_BLOCK = 16


def refuse_blocked_model(model: Path) -> None:
    """No engine of a graph that is already blocked could be right on every CPU."""
    if any(node.domain == DOMAIN for node in model_nodes(read_outline(model))):
        raise TunerError(
            f"{model} was saved with its convolutions laid out for one kind of CPU, and gives wrong results on others. "
            "Give the model that it was made from."
        )


def refuse_other_family(engine: Path, family: str) -> None:
    """`family` is the kind of CPU that a blocked engine says it was saved on."""
    machine = platform.machine().lower().replace("amd64", "x86_64")
    here = f"{machine} without AVX-512"
    if machine == "x86_64" and block_size() == _AVX_512_BLOCK:
        here = f"{machine} with AVX-512"
    # An engine from a system other than Linux names only the machine.
    if family not in (here, machine):
        raise EngineError(
            f"{engine} was laid out for {family}, and would give wrong results on this {here}. "
            "Tune the model again, which gives an engine for any CPU."
        )


@cache
def block_size() -> int | None:
    """None where the runtime has no such layout. It is asked itself, since /proc/cpuinfo knows of no emulator."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, None)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([helper.make_node("ReorderInput", ["x"], ["y"], domain=DOMAIN)], "probe", [x], [y])
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid(DOMAIN, 1)]
    probe = helper.make_model(graph, ir_version=8, opset_imports=opsets)
    try:
        session = open_session(probe.SerializeToString(), UNOPTIMISED | NEVER_RUN)
    except EngineError:
        return None
    # Four channels are padded to one whole block.
    (padded,) = session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})
    return int(padded.shape[1])
