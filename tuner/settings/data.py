"""The part of the table that says which samples to use, and how to judge the outputs."""

from dataclasses import dataclass

from tuner.data.accuracy.table import OVER
from tuner.data.options import FunctionName, OutputRule, TensorFile
from tuner.settings import compound as parts
from tuner.settings.flag import Role, flag
from tuner.settings.kinds import Choice, Number

_ADJUST, _SHAPES = Role.ADJUSTABLE, parts.ShapeText()


# fmt: off
@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Shapes, samples and ε."""

    shapes: str | None = flag("shapes", _SHAPES, "The input shapes to time.")
    min_shapes: str | None = flag("minShapes", _SHAPES, "The smallest shapes that the engine must take.")
    opt_shapes: str | None = flag("optShapes", _SHAPES, "The shapes to optimise for.")
    max_shapes: str | None = flag("maxShapes", _SHAPES, "The largest shapes that the engine must take.")
    load_inputs: tuple[tuple[TensorFile, ...], ...] = flag(
        "loadInputs", parts.SampleFiles(), "One sample, or a folder of them. Repeatable.", ())
    load_ref_outputs: tuple[tuple[TensorFile, ...], ...] = flag(
        "loadRefOutputs", parts.SampleFiles(), "The expected outputs of the n-th sample. Repeatable.", ())
    load_labels: tuple[tuple[TensorFile, ...], ...] = flag(
        "loadLabels", parts.SampleFiles(), "The right answers, in order. ε is then the drop in accuracy.", ())

    accuracy_algorithm: str | None = flag("accuracyAlgorithm", parts.ALGORITHM, "The loss. Default with an ε: l0.",
                                          role=_ADJUST)
    accuracy_threshold: float | None = flag("accuracyThreshold", parts.EPSILON,
                                            "ε: a route passes when loss ≤ ε. Default: as good as the default route.",
                                            role=_ADJUST)
    accuracy_over: str | None = flag("accuracyOver", Choice(OVER),
                                     "How samples combine. Default: mean for top1, kl and labels, else worst.",
                                     role=_ADJUST)
    accuracy_mask: str | None = flag("accuracyMask", parts.TensorName(),
                                     "Positions where this input is 0 do not count.")
    atol: float | None = flag("atol", Number("X"), "l0's absolute tolerance. Default: 1e-5.")
    rtol: float | None = flag("rtol", Number("X"), "l0's relative tolerance. Default: 1e-5.")
    accuracy_function: FunctionName | None = flag("accuracyFunction", parts.Function(),
                                                        "Your own loss over all outputs.")
    outputs: tuple[OutputRule, ...] = flag("outputs", parts.OutputRules(), "Accuracy settings per output.", ())
# fmt: on
