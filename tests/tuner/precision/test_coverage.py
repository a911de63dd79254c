"""What no region holds is named."""

import numpy as np

from tests.standins.rig import QUICK
from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import parsed
from tuner.backends.protocol import Layer
from tuner.precision.coverage import time_notes


def test_only_large_shares_of_the_time_are_named():
    def notes(**times):
        layers = [Layer((kind.lower(),), kind, time_ms=time) for kind, time in times.items()]
        return time_notes([*layers, Layer((), "Reorder", time_ms=20)], in_regions={"conv"})

    expected = "No precision region covers this much of the default's time: 30% in GRU, 15% in Softmax."
    assert notes(Conv=30, Softmax=15, GRU=30, Add=5) == [expected]
    assert notes(Conv=60, Softmax=15, Add=5) == []


def test_the_summary_names_the_weights_and_the_time_of_a_layer_that_has_no_region(cli, tmp_path):
    text = "g (float[40,1,256] x) => (float[40,1,1,8] y) { h = GRU<hidden_size=256>(x, w, r)  y = MatMul(h, o) }"
    weight = np.random.default_rng(0).normal(0, 0.05, (1, 768, 256))
    model = parsed(tmp_path, text, w=weight, r=weight, o=(256, 8))
    np.savez(tmp_path / "sample.npz", **models.samples(model)[0])
    given = f"--model={model}", f"--loadInputs={tmp_path / 'sample.npz'}", f"--tuningCacheFile={tmp_path / 'c.jsonl'}"
    search = "--backend=onnxruntime", "--tunePrecision", "--accuracyConfidence=0", "--maxTrials=2"
    notes = [note for note in cli("run", *given, *search, *QUICK, "--json").json["notes"] if "No precision" in note]
    assert len(notes) == 2 and all(note.endswith("% in GRU.") for note in notes)
    assert "the weights: 99%" in notes[0] and "the default's time" in notes[1]
