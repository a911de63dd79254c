"""The two back ends' traits, and the steps of a conversion with no settings in between."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tests.tuner.backends.ort import models
from tuner.backends.ort import optimised_graph
from tuner.backends.ort import precision as onnxruntime
from tuner.backends.ort.options import OPTIMISED
from tuner.backends.reference import reference_runner
from tuner.backends.trt import precision as tensorrt
from tuner.precision.calibrated_model import CalibratedModel
from tuner.precision.formats import supported_formats
from tuner.precision.model_regions import ModelRegions
from tuner.settings.table import Settings

ORT, TRT = (module.precision_traits(Settings()) for module in (onnxruntime, tensorrt))
ORT = replace(ORT, has_wide_sums=lambda: False)
"""So that a test converts in the same way on every CPU."""


def listing(model, traits=ORT):
    return ModelRegions(model, traits, supported_formats(traits))


def listed(model, traits=ORT):
    return {name: region for name, region in listing(model, traits).regions.items() if region.is_listed}


def prepare(model, traits, samples, folder, formats=("int8",)):
    samples = list(samples)
    return CalibratedModel(
        listing(model, traits), [name for name in formats if name in supported_formats(traits)], samples.copy, folder
    )


class MatMul(OpRun):
    """onnx 1.19's own gives float32 for bfloat16, and then refuses its own result."""

    def _run(self, left, right):
        return (np.matmul(left, right).astype(left.dtype),)


def evaluated(model):
    """A runner that computes in each type. ONNX Runtime's CPU provider widens the short ones, or lacks them."""
    evaluator = ReferenceEvaluator(onnx.load(model), new_ops=[MatMul])
    return lambda sample: dict(zip(evaluator.output_names, evaluator.run(None, sample), strict=True))


def error(model, converted, run=None):
    """The worst relative error of any output on a sample that was calibrated on."""
    sample = models.samples(model)[0]
    expected, found = reference_runner(model)(sample), (run or reference_runner(converted))(sample)
    return max(np.linalg.norm(found[name] - value) / np.linalg.norm(value) for name, value in expected.items())


def as_run(model):
    optimised_graph.save(model, OPTIMISED, model.with_name("as_run.onnx"))
    return Counter(models.operators(model.with_name("as_run.onnx")))


def parsed(folder, graph, opset=17, **weights):
    """A model from ONNX's text form. Each weight is an array, or the shape of one to draw."""
    model = parser.parse_model(f'<ir_version: 11, opset_import: ["" : {opset}]> {graph}')
    random = np.random.default_rng(0)
    for name, given in weights.items():
        array = random.normal(size=given) / np.sqrt(given[0]) if isinstance(given, tuple) else given
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array, np.float32), name))
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"
