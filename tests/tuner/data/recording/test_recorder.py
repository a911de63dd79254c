"""`tuner record` on real programs, and the rules of linking and sampling in this process."""

import json
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import ROOT
from tests.tuner.data.recording.programs import OPEN, record_program, write_models
from tuner.core.errors import TunerError
from tuner.data.recording import overview, program
from tuner.data.recording.reader import read_models, read_requests
from tuner.data.recording.recorder import Recorder
from tuner.data.recording.stored_tensors import read_tensor
from tuner.data.recording.writer import Writer

STORED = ROOT / "tests/fixtures/recording-v1"

EVERY_WAY = """
import multiprocessing, subprocess, threading

def step(hidden):
    return {"token": np.array([[1]]), "hidden": hidden, "past": np.zeros((1, 0, 32), np.float32)}

def with_values():
    [hidden] = encoder.run_with_ort_values(None, {"sound": ort.OrtValue.ortvalue_from_numpy(sound(1))})
    decoder.run(output_names=["logits"], input_feed=step(hidden))

def with_binding():
    given, hidden = sound(2), np.empty_like(sound(2))
    binding = encoder.io_binding()
    binding.bind_input("sound", "cpu", 0, np.float32, given.shape, given.ctypes.data)
    binding.bind_output("hidden", "cpu", 0, np.float32, hidden.shape, hidden.ctypes.data)
    encoder.run_with_iobinding(binding)
    binding = decoder.io_binding()
    for name, array in step(hidden).items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("logits")
    decoder.run_with_iobinding(binding)

with_values()
with_binding()
threads = [threading.Thread(target=transcribe, args=(seed, 1)) for seed in (3, 4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
child = multiprocessing.get_context("fork").Process(target=transcribe, args=(5, 1))
child.start(), child.join()
subprocess.run([sys.executable, "-c", sys.argv[2] + "transcribe(6, 1)", sys.argv[1]], check=True)
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"))


def tuner_record(folder, *command):
    words = [sys.executable, "-m", "tuner", "record", "--out", folder, "--", *command]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True)


def test_every_way_to_run_a_model_is_recorded_and_linked(models, tmp_path):
    folder = record_program(OPEN + EVERY_WAY, tmp_path / "calls", models, OPEN)
    assert overview.describe_gaps(folder) == []
    sounds = set()
    for encoding, decoding in read_requests(folder):
        link = decoding.inputs["hidden"].link
        assert (link.call, link.output) == (encoding.call, "hidden")
        sounds.add(read_tensor(folder, encoding.inputs["sound"]).tobytes())
    chances = {seed: np.random.default_rng(seed) for seed in range(1, 7)}
    assert sounds == {each.standard_normal((3 + seed % 4, 32), np.float32).tobytes() for seed, each in chances.items()}


def test_output_and_exit_code_are_the_programs_and_the_recording_is_private(models, tmp_path, monkeypatch):
    monkeypatch.setenv("PASSWORD", "sesame-1234")
    code = OPEN + "print(transcribe(0))\nsys.exit(3)"
    plain = subprocess.run([sys.executable, "-c", code, models], capture_output=True, text=True)
    ran = tuner_record(tmp_path / "calls", sys.executable, "-c", code, models)
    assert (ran.returncode, ran.stdout) == (3, plain.stdout)
    assert "7 of 9 floating-point inputs are linked" in ran.stderr
    for path in [tmp_path / "calls", *(tmp_path / "calls").rglob("*")]:
        assert path.stat().st_mode & 0o077 == 0
        assert path.is_dir() or b"sesame" not in path.read_bytes()


def test_a_kill_leaves_a_usable_recording(models, tmp_path):
    code = OPEN + "import os\ntranscribe(0)\ntranscribe(1)\nos.kill(os.getpid(), 9)"
    assert tuner_record(tmp_path / "calls", sys.executable, "-c", code, models).returncode == -signal.SIGKILL
    with next((tmp_path / "calls/requests").iterdir()).open("a") as file:
        file.write('{"call": 99, "mod')
    assert [len(request) for request in read_requests(tmp_path / "calls")] == [5, 5]


def test_slips_are_named_and_nothing_is_lost(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not an empty folder" in cli("record", "--out", tmp_path, "--", sys.executable, "-V").err
    assert "Give the whole command" in cli("record", "--out", tmp_path / "calls", "--", "program.py").err
    assert "Nothing was recorded" in cli("record", "--out", tmp_path / "calls", "--", sys.executable, "-V").err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", ["results.txt", "models/trained.onnx"])
def test_what_the_program_wrote_in_the_folder_outlives_an_empty_recording(name, cli, tmp_path):
    code = "import pathlib, sys; file = pathlib.Path(sys.argv[1]); file.parent.mkdir(exist_ok=True); file.touch()"
    ran = cli("record", "--out", tmp_path, "--", sys.executable, "-c", code, tmp_path / name)
    assert "Nothing was recorded" in ran.err
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / name]


class Calls:
    """Calls that no model stands behind."""

    def __init__(self, folder, max_bytes=1 << 30):
        program.create(folder, max_bytes)
        self.folder = folder
        self._recorder = Recorder(Writer(folder))
        self._model = self._recorder.add_model_bytes(b"model")

    def add(self, inputs, outputs):
        self._recorder.add_call(self._model, self._recorder.take_inputs(inputs), outputs, 1.0)

    def lengths(self):
        return sorted(map(len, read_requests(self.folder)))


def tensor(seed, size=2048):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def test_only_an_unchanged_output_is_linked_and_a_tensor_is_stored_once(tmp_path):
    calls = Calls(tmp_path)
    output, zeros = tensor(1), np.zeros(8, np.float32)
    calls.add({"x": tensor(0)}, {"y": output, "z": zeros})
    calls.add({"x": output.reshape(2, -1)}, {})
    calls.add({"x": output.reshape(2, -1)[::-1]}, {})
    calls.add({"x": tensor(0), "state": zeros}, {})
    assert calls.lengths() == [1, 1, 2]
    assert len(list((tmp_path / "tensors").iterdir())) == 2


def test_a_call_that_reads_two_requests_joins_them(tmp_path):
    calls = Calls(tmp_path)
    calls.add({"x": tensor(0)}, {"y": tensor(1)})
    calls.add({"x": tensor(2)}, {"y": tensor(3)})
    calls.add({"picture": tensor(1), "text": tensor(3)}, {"y": tensor(4)})
    assert calls.lengths() == [3]


def test_the_limit_keeps_whole_requests_from_all_through_the_run(tmp_path):
    calls = Calls(tmp_path, max_bytes=150_000)
    for number in range(400):
        calls.add({"number": np.array(number), "x": tensor(number, 128)}, {"y": tensor(1000 + number)})
        calls.add({"y": tensor(1000 + number)}, {})
    assert (
        sum(path.stat().st_size for part in ("requests", "tensors") for path in (tmp_path / part).iterdir()) <= 150_000
    )
    assert set(calls.lengths()) == {2}
    numbers = [int(read_tensor(tmp_path, first.inputs["number"])) for first, _ in read_requests(tmp_path)]
    by_half = Counter(number // 200 for number in numbers)
    assert min(by_half[0], by_half[1]) > len(numbers) / 4 > 25
    assert "random sample" in overview.describe_gaps(tmp_path)[0]


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "stored")) / "calls"


def test_the_stored_example_opens_wherever_it_lies(stored):
    assert [model.file for model in read_models(stored)] == sorted(stored.parent.glob("model/*.onnx"))
    assert [len(request) for request in read_requests(stored)] == [4] * 8


@pytest.mark.parametrize(
    ("pattern", "old", "new", "message"),
    [
        ("recording.json", '"format_version":1', '"format_version":2', "Upgrade the tuner"),
        ("models.jsonl", '"name": "encoder.onnx"', '"name": "../encoder.onnx"', "damaged"),
        ("models.jsonl", "model/encoder.onnx", "gone/encoder.onnx", "not there now"),
        ("requests/*", '"file": "', '"file": "../', "damaged"),
        ("requests/*", '"link": {"call": ', '"link": {"call": 999', "did not come before it"),
        ("requests/*", '"dtype": "int64"', '"dtype": "(,)i8"', "damaged"),
        ("requests/*", '"shape": [1, 1]', '"shape": [1000000, 1000000]', "does not have the size"),
    ],
)
def test_a_damaged_recording_is_refused_in_plain_words(stored, pattern, old, new, message):
    for path in stored.glob(pattern):
        path.write_text(path.read_text().replace(old, new))
    with pytest.raises(TunerError, match=message):
        read_models(stored)
        for call in next(read_requests(stored)):
            [read_tensor(stored, given) for given in call.inputs.values() if not given.link]


def list_models(recording, paths):
    lines = [json.dumps({"key": str(path), "name": path.name, "path": str(path)}) + "\n" for path in paths]
    (recording / "models.jsonl").write_text("".join(lines))


@pytest.mark.parametrize(
    ("places", "names", "labels"),
    [
        ("unet/model.onnx vae/model.onnx", "unet/model.onnx vae/model.onnx", "unet vae"),
        ("faces/find.onnx faces/old/age.onnx", "find.onnx old/age.onnx", "find age"),
        ("app/voice.onnx cache/models/1f2e/words.onnx", "voice.onnx words.onnx", "voice words"),
    ],
)
def test_models_that_lie_near_each_other_keep_their_folders(stored, places, names, labels):
    paths = [stored.parent / place for place in places.split()]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(stored.parent / "model/encoder.onnx", path)
    list_models(stored, paths)
    assert [(model.name, model.label) for model in read_models(stored)] == list(
        zip(names.split(), labels.split(), strict=True)
    )


def test_a_recording_cannot_pass_off_another_file_as_a_model_to_be_copied(stored):
    (stored.parent / "diary.txt").write_text("Dear diary")
    (stored.parent / "small.ort").write_bytes(b"\x14\0\0\0ORTM")
    list_models(stored, [stored.parent / "diary.txt", stored.parent / "small.ort"])
    assert [model.name for model in read_models(stored)] == ["small.ort"]
