import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from routes.expression import read_terms
from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import ORT, error
from tuner.data.accuracy.result import Accuracy
from tuner.precision.conversion import write_for_hint
from tuner.precision.request import PrecisionRequest
from tuner.precision.sensitivity import Judge, Sensitivity
from tuner.precision.space import PrecisionSpace

LOSSY = "-precision:matmul_32x32:12"


@pytest.fixture
def offer(new_folder, tmp_path):
    """Of a chain in which one layer has a weight that takes all the steps of its column."""
    model = onnx.load(models.chain(tmp_path / "m.onnx", (32,) * 15))
    before, lossy = (numpy_helper.to_array(tensor).copy() for tensor in model.graph.initializer[11:13])
    before[:, 0], lossy[0] = 0, 100
    for tensor, array in zip(model.graph.initializer[11:13], (before, lossy), strict=True):
        tensor.raw_data = array.tobytes()
    onnx.save(model, path := tmp_path / "m.onnx")

    def offered(epsilon, expression="", seconds=np.inf):
        space = PrecisionSpace(
            path, ORT, PrecisionRequest(read_terms(expression), search=True, format_flags=("--int8",))
        )
        folder = new_folder()

        def losses(values):
            offered.runs += 1
            return Accuracy({}, float(error(path, write_for_hint(folder, ORT, values, new_folder()))))

        offered.runs = 0
        offered.judge = Judge(losses, lambda found: found.custom / epsilon, 1)
        space.prepare(lambda: models.samples(path), folder, offered.judge, seconds)
        return space.knobs()

    return offered


def test_only_the_region_that_holds_the_lossy_layer_is_split(offer):
    found = offer(0.3)
    regions = {region.name: region for region in found.regions}
    assert found.searched[-3:] == ["-precision:matmul_32x32:10_11", LOSSY, "-precision:matmul_32x32:13"]
    assert list(found.knobs) == found.searched and len(found.searched) == 8
    assert max(found.searched, key=lambda name: regions[name].losses["int8"].custom) == LOSSY
    assert set(regions[LOSSY].losses) == {"int8"}
    assert sum(regions[name].share for name in found.searched) == pytest.approx(1)


def test_nothing_is_split_where_everything_fits_or_the_expression_names_the_region(offer):
    assert len(offer(np.inf).searched) == len(offer(0.3, "-precision:.*=*").searched) == 7


def test_with_no_time_to_split_nothing_is_measured_and_the_hints_follow_piece_by_piece(offer):
    found = offer(0.3, seconds=0)
    assert offer.runs == 0 and len(found.searched) == 7

    regions, is_complete, calls = found.regions, False, 0
    while not is_complete:
        sensitivity = Sensitivity(regions, offer.judge)
        is_complete = sensitivity.measure(found.searched, ["int8", "int8_token"], seconds=0)
        regions = sensitivity.regions
        calls += 1
    assert calls == offer.runs == 2 * (1 + 7)
    losses = {region.name: region.losses["int8"].custom for region in regions if region.losses}
    assert list(losses) == found.searched
    assert max(losses, key=losses.get) == "-precision:matmul_32x32:12_13"


def test_splitting_ends_by_the_clock_where_its_estimate_was_too_low(offer):
    found = offer(0.3, seconds=0)
    sensitivity = Sensitivity(found.regions, offer.judge)
    assert sensitivity.split(found.searched, "int8", runs=100, seconds=0) == found.searched
    assert offer.runs == 1


def test_a_harmless_format_takes_one_run(offer):
    found = offer(1e3, seconds=0)
    sensitivity = Sensitivity(found.regions, offer.judge)
    assert sensitivity.measure(found.searched, ["int8"])
    assert offer.runs == 1
    assert {region.measured_with["int8"] for region in sensitivity.regions if region.losses} == {7}
