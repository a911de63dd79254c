"""A third kind of subject, which the product knows nothing of: x to the eighth power, in one of two ways."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from routes import Knobs
from routes.knobs import Knob
from tuner.subject.kinds import SubjectKind
from tuner.subject.single_graph import SingleGraph

KIND = SubjectKind(f"{__name__}:Powers", lambda settings: "powers" if settings.workload == "powers" else None)
METHOD = "-workload:method"


class Powers(SingleGraph):
    def own_knobs(self):
        return Knobs([Knob(METHOD, ("repeat", "square", "wrong"), "repeat", "How to multiply.")])

    def own_samples(self):
        x = np.linspace(0.5, 1.5, 64, dtype=np.float32)
        return [({"x": x}, {"y": x**8})]

    def graph(self, route, folder):
        method = route.get(METHOD, "repeat")
        names = ["x", *(f"step{step}" for step in range({"repeat": 6, "square": 2, "wrong": 1}[method])), "y"]
        nodes = [
            helper.make_node("Mul", [last, "x" if method == "repeat" else last], [name], name)
            for last, name in zip(names, names[1:], strict=False)  # noqa: RUF007
        ]
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [64]) for name in "xy")
        graph = helper.make_graph(nodes, "powers", [x], [y])
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), folder / "m.onnx"
        )
        return folder / "m.onnx"
