"""Outputs that are fed back, where the samples show single steps."""

from dataclasses import replace

import numpy as np
import pytest

from tests.tuner.data.samples.cases import parse_model
from tuner.backends.reference import reference_runner
from tuner.core.tensors import Interface, TensorSpec
from tuner.data.checking import check
from tuner.data.options import TensorFile
from tuner.data.samples.feedback import named_pairs
from tuner.data.samples.own_state import Streams
from tuner.data.samples.prepare import prepare_samples
from tuner.graph.model import read_interface
from tuner.settings import Settings


class Case:
    def __init__(self, folder, model, samples):
        for number, sample in enumerate(samples):
            np.savez(folder / f"{number}.npz", **sample)
        given = tuple((TensorFile(None, folder / f"{number}.npz"),) for number in range(len(samples)))
        self.settings = Settings(backend="onnxruntime", model=model, load_inputs=given, tune_precision=True)
        self.folder = folder / "prepared"
        self.folder.mkdir()
        self.plan = prepare_samples(self.settings, model, read_interface(model), self.folder)
        self.run = reference_runner(model)

    def loss(self, output, drifting, factor):
        """Of an engine that gets one output slightly wrong at each step."""
        self.runs = 0

        def engine(inputs):
            self.runs += 1
            outputs = self.run(inputs)
            return outputs | {drifting: outputs[drifting] * np.float32(factor)}

        return check(engine, self.plan, self.folder, self.settings, None).overall.losses[output]["relL2"]


def stream(folder, keep, names=("state", "next_state"), every=5):
    before, after = names
    graph = f"""g (float[1,16] x, float[1,16] {before}) => (float[1,16] y, float[1,16] {after}) {{
        kept = Mul({before}, keep)  {after} = Add(kept, x)  y = Neg({after})
    }}"""
    model = parse_model(folder, graph, keep=np.float32(keep))
    chance, state, samples = np.random.default_rng(0), np.zeros((1, 16), np.float32), []
    for _ in range(4 * every):
        samples.append({"x": chance.standard_normal((1, 16), np.float32), before: state})
        state = np.float32(keep) * state + samples[-1]["x"]
    return Case(folder, model, samples[::every])


def test_an_error_in_the_state_adds_up_for_as_long_as_the_model_remembers(tmp_path):
    case = stream(tmp_path, keep=0.98)
    assert case.plan.feedback.steps == 256
    assert case.loss("y", "next_state", 1.0) == 0
    assert case.loss("y", "next_state", 1.001) > 0.02


@pytest.mark.parametrize(("keep", "steps"), [(0.1, 8), (1.5, 8), (1.0, 1024)])
def test_a_model_that_forgets_or_amplifies_is_run_for_few_steps(tmp_path, keep, steps):
    assert stream(tmp_path, keep).plan.feedback.steps == steps


def test_a_state_with_no_telling_name_is_known_by_its_values(tmp_path):
    assert stream(tmp_path, 0.5, ("input_3", "stack_2"), every=1).plan.feedback.states == {"input_3": "stack_2"}


def test_samples_that_start_from_one_state_get_streams_of_their_own(tmp_path):
    case = stream(tmp_path, keep=0.9)
    streams = Streams(case.plan.feedback, case.folder)
    starts = [{"x": np.full((1, 16), value, np.float32), "state": np.zeros((1, 16), np.float32)} for value in (1, 2, 1)]
    first, second, again = (streams.advance(case.run, start, 20)["state"].tolist() for start in starts)
    assert first == again != second


def interface(inputs, outputs):
    return Interface(*(tuple(TensorSpec(name, "float32", None) for name in names) for names in (inputs, outputs)))


@pytest.mark.parametrize(
    "names",
    [
        "state:stateN",
        "h:hn",
        "c0:cn",
        "h_0:h_n",
        "r1i:r1o",
        "past:present",
        "cache_in:cache_out",
        "cached_key_3:new_cached_key_3",
        "past_key_values.0.decoder.key:present.0.decoder.key",
    ],
)
def test_the_usual_names_are_paired(names):
    before, after = names.split(":")
    assert named_pairs(interface(["x", before], ["y", after])) == {before: after}


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        (["input", "scale"], ["output", "score"]),
        (["image_in", "noise"], ["image_out", "score"]),
        (["hidden_states", "attention_mask"], ["output_hidden_states", "attentions"]),
    ],
)
def test_what_only_passes_through_a_model_is_not(inputs, outputs):
    assert named_pairs(interface(inputs, outputs)) == {}


def decoder(folder, lengths):
    graph = """g (float[1,1,16] x, float[1,n,16] past) => (float[1,1,16] y, float[1,m,16] present) {
        present = Concat<axis=1>(past, x)  y = ReduceMean<axes=[1]>(present)
    }"""
    samples = []
    for seed, length in lengths:
        tokens = np.random.default_rng(seed).uniform(1, 2, (1, 9, 16)).astype(np.float32)
        samples.append({"x": tokens[:, length : length + 1], "past": tokens[:, :length]})
    return Case(folder, parse_model(folder, graph), samples)


def test_a_sample_that_continues_another_reads_the_engines_own_cache(tmp_path):
    case = decoder(tmp_path, [(0, 0), (0, 1), (0, 4), (1, 0), (1, 1)])
    assert case.plan.feedback.continues == {1: 0, 2: 1, 4: 3}
    assert case.loss("y", "present", 1.0) == 0
    assert case.loss("y", "present", 1.1) > 0.03
    assert case.runs == 5


@pytest.mark.parametrize(("remembered_bytes", "runs"), [(1 << 20, 8), (0, 12)])
def test_steps_that_are_checked_out_of_order_give_the_same_losses(tmp_path, monkeypatch, remembered_bytes, runs):
    case = decoder(tmp_path, [(seed, length) for seed in (0, 1) for length in range(4)])
    in_order = case.loss("y", "present", 1.1)
    monkeypatch.setattr("tuner.data.samples.own_state._MAX_REMEMBERED_BYTES", remembered_bytes)
    case.plan = replace(case.plan, only=(1, 5, 3, 0, 2, 4, 6, 7))
    assert case.loss("y", "present", 1.1) == in_order
    assert case.runs == runs


def test_a_cache_that_cannot_be_followed_is_said_to_be(tmp_path):
    assert "no sample continues another" in decoder(tmp_path, [(0, 2), (1, 3)]).plan.notes[-1]
