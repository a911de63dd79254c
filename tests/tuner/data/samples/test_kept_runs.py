import numpy as np
import pytest

from tests.standins.rig import write_doubler
from tuner.data.samples import kept_runs
from tuner.data.samples.kept_runs import KeptRuns


@pytest.fixture
def outputs_of(tmp_path, monkeypatch):
    """Of a new runner, as in a new job. The model adds the number of real runs so far, so that each one shows."""
    monkeypatch.setattr(kept_runs, "MIN_SECONDS", 0)
    monkeypatch.setattr(kept_runs, "_SECONDS_PER_BYTE", 0)
    real_runs = []

    def model(inputs):
        real_runs.append(inputs)
        return {"y": inputs["x"] + len(real_runs), "text": np.array(["a"], object)}

    def run(*values, doc=""):
        write_doubler(tmp_path / "m.onnx", doc)
        runner = KeptRuns(tmp_path / "runs", tmp_path / "m.onnx", model)
        return [int(runner({"x": np.array([value])})["y"][0]) for value in values]

    return run


def test_a_later_job_goes_on_where_an_earlier_one_stopped(outputs_of):
    assert outputs_of(100, 200) == [101, 202]
    assert outputs_of(100, 200, 300) == [101, 202, 303]


def test_a_second_run_on_the_same_inputs_is_a_real_one(outputs_of):
    assert outputs_of(100, 100) == outputs_of(100, 100) == [101, 102]


def test_other_inputs_another_graph_and_a_damaged_file_are_run_again(outputs_of, tmp_path):
    assert outputs_of(100) + outputs_of(200) == [101, 202]
    [path] = (tmp_path / "runs").iterdir()
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert outputs_of(200) + outputs_of(200, doc="another") == [203, 204]


def test_quick_runs_are_not_kept(outputs_of, tmp_path, monkeypatch):
    monkeypatch.setattr(kept_runs, "MIN_SECONDS", 1000)
    assert outputs_of(100) + outputs_of(100) == [101, 102]
    assert not (tmp_path / "runs").exists()
