"""What all routes share, done once: the opset upgrade, folding and calibration."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from tuner.backends.precision import PrecisionTraits
from tuner.core.errors import EngineError, TunerError
from tuner.core.tensors import Tensors
from tuner.graph import opening
from tuner.precision.calibration import Calibration
from tuner.precision.folding import fold_batch_norms
from tuner.precision.formats import offered
from tuner.precision.network import Network
from tuner.precision.plan import GRAPH, PLAN, Plan
from tuner.precision.regions import split


def prepare(model: Path, traits: PrecisionTraits, samples: Iterable[Tensors], folder: Path) -> None:
    network = Network(opening.open_graph(model), model.parent)
    regions = split(network.model, model.parent, traits)
    plan = Plan({name: [str(operator.node.name) for operator in found] for name, found in regions.items()}, {})
    rewrites = [rewrite for row in offered(traits).values() for rewrite in row if rewrite.operators(network)]
    needed, given = max((rewrite.opset for rewrite in rewrites), default=0), opening.opset(network.model)
    try:
        fold_batch_norms(network)
        graph = opening.gather_weights(network.model, model.parent, folder)
        try:
            network = Network(opening.upgraded(graph, needed) if given < needed else graph, folder)
        except ValueError as error:
            raise TunerError(
                f"Converting needs opset {needed}, and {model.name} cannot be upgraded from opset {given} ({error}). "
                f"Export it with opset {needed} or later."
            ) from None
        opening.save_graph(network.model, folder / GRAPH)
        calibration = Calibration(network)
        for rewrite in rewrites:
            rewrite.watch(network, calibration)
        try:
            plan.measured = calibration.run(samples)
        except EngineError as error:
            # A model with TensorRT plugins cannot be calibrated, but can still use fp16.
            if all(rewrite.is_calibrated for rewrite in rewrites):
                raise TunerError(f"Cannot calibrate {model.name} for int8. {error} Check the samples.") from None
            plan.uncalibrated = str(error)
        (folder / PLAN).write_bytes(msgspec.json.encode(plan))
    except OSError as error:
        raise TunerError(
            f"Cannot convert the weights of {model.name}: {error}. Check its weight files and the free space."
        ) from None
