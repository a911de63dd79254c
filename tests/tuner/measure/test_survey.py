"""A file past a limit is refused before it is hashed."""

import pytest

from tests.standins.rig import ROOT

MODEL = f"--model={ROOT}/tests/fixtures/v1/model.onnx"


@pytest.mark.parametrize(
    ("name", "flags", "why"),
    [
        ("items.txt", ["--workload=knapsack", "--data"], "over the limit"),
        ("costs.npz", ["--workload=transport", "--data"], "not an .npz"),
        ("x.bin", [MODEL, "--loadInputs"], "over the limit"),
        ("x.json", [MODEL, "--loadInputs"], "over the limit"),
        ("labels.txt", [MODEL, "--loadInputs=x.npy", "--accuracyThreshold=0.1", "--loadLabels"], "over the limit"),
    ],
)
def test_a_terabyte_is_refused_within_the_time_limit(cli, tmp_path, monkeypatch, name, flags, why):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.npy").touch()
    with (tmp_path / name).open("wb") as sparse:
        sparse.truncate(1 << 40)
    ran = cli("run", "--backend=onnxruntime", "--tuningTimeOut=60", *flags, name)
    (tmp_path / name).unlink()
    assert ran.code == 2 and why in ran.err
