"""Tuning a recorded program, from its rules to whole sweeps."""

import json
import shutil
from contextlib import closing
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.conftest import ROOT
from tests.standins.trt_setup import environment, plan_header, run_tuner
from tests.tuner.data.recording.programs import TRANSCRIBE, record_program, run_program, save
from tests.tuner.data.recording.test_recorder import Calls, tensor
from tuner.backends import traits_of
from tuner.core.errors import OutOfTimeError, TunerError
from tuner.data.recording.reader import read_requests
from tuner.data.recording.replay import join
from tuner.data.recording.traffic import deal
from tuner.data.recording.typical_calls import strata_for
from tuner.settings import Settings
from tuner.subject.protocol import SubjectKnobs, Workspace
from tuner.subject.recorded.program import RecordedProgram, shared_slowdowns

STORED = ROOT / "tests/fixtures/recording-v1"
QUICK = ["--warmUp=0", "--duration=0", "--iterations=3"]
RULE = ["--accuracyAlgorithm=kl", "--accuracyThreshold=0.2"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The current folder holds `calls` and `model`."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return Path.cwd()


class Prepared:
    def __init__(self, folder, **settings):
        self.folder = Path(mkdtemp(dir=folder))
        self.settings = Settings(backend="onnxruntime", recording=folder / "calls", **settings)
        self.backend = traits_of("onnxruntime").open(self.settings)
        (self.folder / "prepared").mkdir()
        self.preparation = self.subject().prepare(())
        self.plan = self.preparation.plan

    def subject(self):
        folder = self.folder
        workspace = Workspace(folder / "prepared", Path(mkdtemp(dir=folder)), print, print, kept=folder / "kept")
        return RecordedProgram(self.settings, self.backend, workspace)

    def build(self, route):
        return self.subject().build(route, self.plan, Path(mkdtemp(dir=self.folder))).engine

    def region(self, model):
        return next(name for name in self.preparation.knob_list.searched if name.startswith(f"-precision:{model}/"))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = Path(shutil.copytree(STORED, tmp_path_factory.mktemp("program") / "stored"))
    return Prepared(folder, tune_precision=True, accuracy_algorithm="kl", accuracy_threshold=0.05)


def test_a_replay_gives_what_the_engines_would_give_the_program(prepared):
    engine = prepared.build({prepared.region("encoder"): "int8", prepared.region("decoder"): "int8"})
    decoder, encoder = (onnxruntime.InferenceSession(engine.with_name(f"engine.{at}.onnx")) for at in (0, 1))
    subject = prepared.subject()
    sample = subject.inputs(0)
    [hidden] = encoder.run(None, {"sound": sample["sound"]})
    past, expected = sample["past"], []
    request = next(read_requests(prepared.settings.recording))
    for call in request[1:]:
        token = np.frombuffer(call.inputs["token"].base64, np.int64).reshape(1, 1)
        logits, past = decoder.run(None, {"token": token, "hidden": hidden, "past": past})
        expected.append(logits)
    with closing(subject.load(engine)) as loaded:
        outputs = loaded.run(sample)
    assert list(outputs) == ["logits"]
    np.testing.assert_array_equal(outputs["logits"], np.concatenate(expected))


def test_the_encoders_loss_is_judged_on_the_decoders_output(prepared):
    subject = prepared.subject()
    with closing(subject.load(prepared.build({prepared.region("encoder"): "int8"}))) as engine:
        checked = subject.check(prepared.plan, engine.run, engine.run)
    assert list(checked.overall.losses) == ["logits"]
    assert checked.overall.losses["logits"]["kl"] > 0
    assert checked.bound is not None


def test_each_call_counts_as_often_as_a_request_makes_it(prepared, monkeypatch):
    def time(self, inputs, runs):
        return [10.0 if "sound" in inputs else 1.0] * runs

    monkeypatch.setattr("tuner.backends.ort.session.SessionEngine.time", time)
    subject = prepared.subject()
    with closing(subject.load(prepared.build({}))) as engine:
        assert engine.time(subject.inputs(0), 2) == pytest.approx([13, 13])
        pace = engine.pace()
    assert subject.is_decoder
    assert (pace.first_token_ms, pace.tokens_per_second) == pytest.approx((11, 1000))


def test_only_a_changed_model_is_built_again_unless_the_route_is_repeated(prepared, monkeypatch):
    built, build = [], prepared.backend.build
    monkeypatch.setattr(prepared.backend, "build", lambda *given: built.append(given) or build(*given))
    encoder, decoder = prepared.region("encoder"), prepared.region("decoder")
    prepared.build({encoder: "keep", decoder: "w8"})
    counts = []
    for route in [{encoder: "w8", decoder: "w8"}] * 2:
        built.clear()
        prepared.build(route)
        counts.append(len(built))
    assert counts == [1, 2]


def test_what_only_a_sessions_options_could_give_is_not_searched(prepared):
    session_knobs = traits_of("onnxruntime").session_knobs
    assert not [name for name in prepared.preparation.knob_list.searched if name.startswith(session_knobs)]


def test_a_knob_that_helps_one_model_is_not_put_off_for_another():
    doubts = {"-fusions": {"on": 0.02}, "-level": {"none": 0.2}}
    encoder = SubjectKnobs("", ("-fusions", "-level"), slowdowns=doubts)
    decoder = SubjectKnobs("", ("-fusions",))
    assert list(shared_slowdowns([encoder, decoder])) == ["-level"]


def test_a_model_that_no_longer_fits_its_calls_is_named(stored):
    save(stored / "model/encoder.onnx", "g (float[1,n,16] sound) => (float[1,n,16] hidden) { hidden = Tanh(sound) }")
    with pytest.raises(TunerError, match=r"'sound' of .*encoder.onnx is .*record the program again"):
        Prepared(stored)


def test_unlinked_kinds_of_request_share_each_sample_and_a_cut_one_is_dropped(tmp_path):
    calls = Calls(tmp_path)
    for frame in range(10):
        calls.add({"frame": tensor(frame, 8)}, {"boxes": tensor(100 + frame, 8)})
        for face in range(3):
            calls.add({"face": tensor(200 + 3 * frame + face, 8)}, {"age": tensor(300 + 3 * frame + face, 8)})
    calls.add({"frame": tensor(999, 8)}, {"features": tensor(998, 8)})
    traffic = deal(list(read_requests(tmp_path)))
    assert len(traffic.samples) == 10
    for sample in traffic.samples:
        assert sorted(request.outputs[0][0] for request in sample) == ["age", "age", "age", "boxes"]


@pytest.mark.parametrize(
    ("shapes", "joined"),
    [
        ([(1, 5)] * 3, (3, 5)),
        ([(1, 2, 5), (1, 3, 5)], (1, 5, 5)),
        ([(), ()], (2,)),
        ([(1, 2, 2), (1, 3, 3)], (1, 1, 13)),
    ],
)
def test_steps_are_joined_without_losing_a_value(shapes, joined):
    assert join([np.ones(shape) for shape in shapes]).shape == joined


def test_a_sweep_delivers_a_folder_that_drops_in_and_is_checked_again(stored, cli, monkeypatch):
    def take_all_the_time(measurer, *engines):
        measurer.deadline = 0
        raise OutOfTimeError

    monkeypatch.setattr("tuner.measure.service.Measurer.compare_layers", take_all_the_time)
    (stored / "model/.token").write_text("secret")
    flags = ["--recording=calls", "--backend=onnxruntime", "--tunePrecision", "--objective=size", *RULE, *QUICK]
    ran = cli("run", *flags, "--maxTrials=3", "--saveEngine=tuned", "--saveRoute=route.yaml", "--json")
    assert ran.code == 0, ran.err
    assert (ran.json["verdict"], ran.json["engine"]) == ("smaller", str(stored / "tuned"))
    assert ran.json["pace"]["first_token_ms"] > 0
    names = sorted(path.name for path in (stored / "tuned").iterdir())
    assert names == [".tuner-files.json", "decoder.onnx", "encoder.onnx", "vocabulary.json"]
    assert [len(json.loads(line)) for line in run_program(TRANSCRIBE, "tuned", 2).splitlines()] == [5, 5]

    (stored / "tuned/decoder.onnx").unlink()
    (stored / "model/vocabulary.json").write_text("[]")
    assert cli("run", "--continue").code == 0
    assert (stored / "tuned/decoder.onnx").is_file() and (stored / "tuned/vocabulary.json").read_text() == "[]"
    assert "tokens a second" in cli("report", "calls.tuning.jsonl").out

    checked = cli("check", "route.yaml", "--against=tuned", "--saveEngine=checked", "--tolerance=90%")
    assert checked.code == 0, checked.out
    assert (stored / "checked/decoder.onnx").read_bytes() == (stored / "tuned/decoder.onnx").read_bytes()

    save(stored / "model/encoder.onnx", "g (float[1,n,32] sound) => (float[1,n,32] hidden) { hidden = Tanh(sound) }")
    assert "have changed: model encoder.onnx" in cli("run", "--continue").err


def test_links_beside_a_model_are_copied_only_from_where_the_model_itself_lies(stored, cli):
    (stored / "model").rename(stored / "blobs")
    (stored / "model").mkdir()
    for path in (stored / "blobs").iterdir():
        (stored / "model" / path.name).symlink_to(path)
    (stored / "diary.txt").write_text("Dear diary")
    (stored / "model/config.json").symlink_to(stored / "diary.txt")
    ran = cli("run", "--recording=calls", "--backend=onnxruntime", "--setBuildRoute=", *QUICK, "--saveEngine=tuned")
    assert ran.code == 0, ran.err
    assert [path.name for path in (stored / "tuned").glob("[!.]*.json")] == ["vocabulary.json"]


@pytest.mark.parametrize(("share", "groups", "strata"), [(1.0, 1, 6), (0.8, 2, 3), (0.2, 2, 1), (0.01, 3, 1)])
def test_calls_that_take_little_of_the_time_get_few_stand_ins(share, groups, strata):
    assert strata_for(share, groups) == strata


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--saveEngine=model", "is also an input"),
        ("--saveEngine=model/vocabulary.json", "names a folder"),
        ("--saveEngine=mine", "would replace a file that is not one that the tuner saved"),
        ("--saveRoute=model/encoder.onnx", "is also an input"),
        ("--loadInputs=model", "Leave out --loadInputs"),
        ("--maxShapes=noise:1x9x32", "names 'noise'"),
    ],
)
def test_slips_are_refused_before_any_build(stored, cli, flag, message):
    (stored / "mine").mkdir()
    (stored / "mine/vocabulary.json").write_text("my own")
    ran = cli("run", "--recording=calls", "--backend=onnxruntime", flag)
    assert ran.code == 2 and message in ran.err
    assert (stored / "mine/vocabulary.json").read_text() == "my own"


def test_tensorrt_gets_each_models_profile_from_the_recording(stored):
    flags = ["--backend=tensorrt", "--tuneBuildRoutes=-precision:.*=[keep|fp16]", "--maxShapes=past:1x50x32"]
    ran = run_tuner(
        ["run", "--recording=calls", *flags, *RULE, *QUICK, "--saveEngine=tuned", "--json"], stored, environment()
    )
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["trials"]["ok"] >= 3
    [encoder], [decoder] = (plan_header(stored / f"tuned/{name}.plan")["profiles"] for name in ("encoder", "decoder"))
    assert (encoder["sound"][0], encoder["sound"][2]) == ([1, 3, 32], [1, 6, 32])
    assert (decoder["past"][0], decoder["past"][2]) == ([1, 0, 32], [1, 50, 32])


PIPELINE = """
import sys, numpy as np, onnxruntime as ort
text, unet, spare = (ort.InferenceSession(f"{sys.argv[1]}/{name}/model.onnx") for name in ("text", "unet", "spare"))
[prompt] = text.run(None, {"x": np.ones((1, 32), np.float32)})
for seed in range(8):
    unet.run(None, {"x": prompt + np.random.default_rng(seed).standard_normal((1, 32), np.float32)})
"""


def test_a_rarely_called_model_is_not_converted_and_an_uncalled_one_is_copied(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("text", "unet", "spare")):
        graph = "g (float[1,32] x) => (float[1,32] y) { y = MatMul(x, w) }"
        path = save(tmp_path / f"model/{name}/model.onnx", graph, w=tensor(seed, (32, 32)))
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx_data")
    record_program(PIPELINE, tmp_path / "calls", "model")
    searched = Prepared(tmp_path, tune_precision=True).preparation.knob_list.searched
    assert [name.split("/")[0] for name in searched if name.startswith("-precision:")] == ["-precision:unet"]

    ran = cli("run", "--recording=calls", "--backend=onnxruntime", "--setBuildRoute=", *QUICK, "--saveEngine=tuned")
    assert ran.code == 0, ran.err
    shutil.rmtree(tmp_path / "model")
    run_program(PIPELINE, "tuned")
