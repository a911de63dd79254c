"""What older releases of TensorRT lack. Its bindings are asked, since a version number does not always tell."""

import operator
import re
from typing import Any

from tuner.core.errors import TunerError

OLDEST = (10, 3)
"""That of JetPack 6.1 and 6.2, and the oldest whose bindings our tests hold our calls against."""

ALIASED_OUTPUTS = "ICudaEngine.get_aliased_input_tensor"
ENGINE_STATISTICS = "ICudaEngine.get_engine_stat"
FP4 = "DataType.FP4"
MAX_TACTICS = "IBuilderConfig.max_num_tactics"
TILING = "TilingOptimizationLevel"


def has(trt: Any, name: str) -> bool:
    """`name` is a path from the module, such as DataType.FP4."""
    try:
        operator.attrgetter(name)(trt)
    except AttributeError:
        return False
    return True


def require(trt: Any, name: str, wanted_by: str) -> None:
    if not has(trt, name):
        raise TunerError(
            f"TensorRT {trt.__version__} does not have what {wanted_by} needs. Remove it, or use a release that does."
        )


def check_version(trt: Any) -> None:
    version = tuple(int(number) for number in re.findall(r"\d+", trt.__version__))
    if version < OLDEST:
        raise TunerError(f"TensorRT {trt.__version__} is too old. The tuner needs {OLDEST[0]}.{OLDEST[1]} or later.")
