"""Flags, YAML and route files, as people write and save them."""

import inspect
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.core.errors import TunerError
from tuner.core.shape_flags import ProfileText
from tuner.data.options import OutputRule, TensorFile
from tuner.settings import Settings
from tuner.settings.arguments import read_arguments, write_arguments
from tuner.settings.forms import read_settings, write_settings
from tuner.settings.gathering import check_combination, gather
from tuner.settings.table import FLAGS

CONFIG = """\
# ε for the nightly run
model: models/m.onnx
tuneBuildRoutes: -a=[on|off]
accuracyAlgorithm: lInf
accuracyThreshold: 1e-3
tunePrecision: on
noTF32: off
shapes: x:1x4
"""
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-32": lambda text: text.encode("utf-32"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "tab after the colon": lambda text: text.replace(": ", ":\t").encode(),
    "tab at the end": lambda text: text.replace("\n", "\t\n").encode(),
    "other case": lambda text: text.replace("accuracy", "ACCURACY_").replace("lInf", "LINF").encode(),
}


def from_flags(line):
    arguments = read_arguments(shlex.split(line))
    found = Settings(**gather(arguments.plain, arguments.config, "--"))
    check_combination(found)
    return found


def from_yaml(folder, text, flags=""):
    (folder / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return from_flags(f"--config {folder}/c.yaml {flags}")


def test_each_flag_is_declared_once_and_none_is_left_out_of_the_table():
    declared = [name for part in Settings.__mro__ for name in inspect.get_annotations(part)]
    assert sorted(declared) == sorted(FLAGS)
    assert len({flag.name for flag in FLAGS.values()}) == len(FLAGS)


def test_yaml_means_what_the_user_meant_and_its_paths_are_its_own(tmp_path):
    found = from_yaml(tmp_path, CONFIG)
    assert (found.model, found.accuracy_threshold) == (tmp_path / "models/m.onnx", 0.001)
    assert (found.tune_precision, found.no_tf32, found.tune_build_routes) == (True, False, "-a=[on|off]")
    assert from_yaml(tmp_path, "accuracyThreshold: .inf").accuracy_threshold == float("inf")


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_yaml_reads_the_same_however_it_was_saved(tmp_path, save):
    assert from_yaml(tmp_path, save(CONFIG)) == from_yaml(tmp_path, CONFIG)


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_route_files_and_knob_lists_read_the_same_however_they_were_saved(tmp_path, cli, save):
    knobs = (
        '[I] log line\n{"tuner_options": [{"option": "-a", "allowed_values": "-a=[on|off]", "default_value": "on"}]}'
    )
    (tmp_path / "k.json").write_bytes(save(knobs))
    (tmp_path / "r.txt").write_bytes(save("# comment\n\n-a=[on|off]  # both\n"))
    ran = cli("run", "--dryRun", "--knobFile", tmp_path / "k.json", "--tuneBuildRouteFile", tmp_path / "r.txt")
    assert ran.out == "2 routes\n[0]:-a=on\n[1]:-a=off\n"


def test_flags_override_the_file_and_displace_its_alternatives(tmp_path):
    found = from_yaml(tmp_path, CONFIG, "--workload knapsack --tunePrecision=false --setBuildRoute -a=on --shapes y:2")
    assert (found.model, found.tune_build_routes, found.tune_precision, found.shapes) == (None, None, False, "y:2")


def test_yaml_gives_outputs_their_own_rules(tmp_path):
    found = from_yaml(tmp_path, "outputs:\n  'on': ignore\n  scores: {accuracyAlgorithm: cos, accuracyThreshold: 1e-3}")
    assert found.outputs == (OutputRule("on", ignore=True), OutputRule("scores", "cos", 0.001))


BOMB = "a: &a [x,x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"{name}: &{name} [{','.join(['*' + inner] * 10)}]\n" for inner, name in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("maxTrails: 3", "Did you mean maxTrials"),
        ("seed: 1\nseed: 2", "line 2: the key 'seed' appears twice"),
        ("seed: 1\nSEED: 2", "seed is given twice"),
        ("onnx: a\nmodel: b", "model is given twice"),
        ("outputs:\n\ty: ignore", "line 2: it has a tab"),
        ("outputs: {y: {treshold: 1}}", "Did you mean accuracyThreshold"),
        ("model: [a, b]", "model takes one value"),
        ("model:x.onnx", "a space after each colon"),
        ("model: caf\xe9".encode("latin-1"), "Save it as UTF-8"),
        (b"seed: 1\0\0", "is binary"),
        (BOMB, "aliases expand past the limit"),
        ("a: &a [*a]", "aliases expand past the limit"),
        ("a: " + "[" * 5000, "20 levels|nesting depth"),
        ("#" * (2 << 20), "over the limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_yaml_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(TunerError, match=message):
        from_yaml(tmp_path, text)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--maxTrails 3", "Did you mean --maxTrials"),
        ("--maxTrials", "needs a value"),
        ("--maxTrials 2.5", "whole number of 1 or more"),
        ("--accuracyThreshold nan", "takes a number"),
        ("--tuningSearch mixd", "Did you mean mixed"),
        ("--tuneBuildRoutes -a=1 -b=2", "Quote the whole expression"),
        ("--tuneBuildRoutes -a=1 --tuneBuildRoutes -b=2", "given twice"),
        ("x.onnx", "--model FILE"),
        ("--model a --workload b", "not both"),
        ("--saveAllEngines", "--saveEngine"),
        ("--profile=1 --minShapes=x:1", "none left out"),
        ("--refPair=0 --loadInputs=x:a", "needs both"),
        ("--loadInputs a.npz,b.npz", "Repeat the flag"),
        ("--layerPrecisions=x:fp16", "-precision: knobs"),
    ],
)
def test_bad_flags_are_refused_with_the_fix(line, message):
    with pytest.raises(TunerError, match=message):
        from_flags(line)


def test_profiles_and_pairs_group_the_flags_that_follow_them():
    found = from_flags(
        "--profile=1 --optShapes=x:8 --profile=0 --minShapes=x:1 --maxShapes x:[4] "
        "--refPair=1 --loadRefOutputs=y:/d --loadInputs=x:/c --refPair=0 --loadInputs=in:0:/a --loadRefOutputs=y:/b"
    )
    assert found.profiles == (ProfileText("x:1", None, "x:[4]"), ProfileText(None, "x:8", None))
    assert found.load_inputs == ((TensorFile("in:0", Path("/a")),), (TensorFile("x", Path("/c")),))
    assert [files[0].path.name for files in found.load_ref_outputs] == ["b", "d"]


def test_settings_survive_their_stored_form_and_their_command_line():
    found = from_flags(
        "--onnx '/a b/m.onnx' --accuracyThreshold inf --loadInputs \"'onnx::C_1':'/x:1.bin'\" --loadInputs /s.npz "
        "--profile=0 --minShapes=x:1 --profile=1 --maxShapes=x:2 --staticPlugins /a.so --plugins /b.so --noTF32 "
        "--accuracyFunction /f.py:loss --trialTimeOut=-1 --devices 0,2"
    )
    plain = write_settings(found)
    assert read_settings(plain, Path("/elsewhere")) == found
    assert from_flags(shlex.join(write_arguments(plain))) == found


WORDS = st.text(alphabet="ax1-.:,'[]=e/~ \t\0é", max_size=12)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from([flag.name for flag in FLAGS.values()] + ["refPair"]), WORDS), max_size=3))
def test_any_flags_give_settings_that_can_be_stored_or_one_of_our_errors(flags):
    try:
        found = from_flags(shlex.join(f"--{name}={value}" for name, value in flags))
    except TunerError as error:
        assert str(error)
    else:
        assert read_settings(write_settings(found), Path("/")) == found


@pytest.mark.parametrize(("text", "size"), [("50", 50 << 20), ("1.5G", 3 << 29), ("40MB", 40_000_000), ("2 kib", 2048)])
def test_sizes_are_read_as_people_write_them(text, size):
    assert read_settings({"maxEngineSize": text}, Path("/")).max_engine_size == size


def test_a_dot_that_may_separate_thousands_is_not_taken_for_a_decimal_point():
    assert [read_settings({"maxTrials": text}, Path("/")).max_trials for text in ("1e3", "10.0", 1000.0)] == [
        1000,
        10,
        1000,
    ]
    for text in ("1.000", "12.000", "1.000.000"):
        with pytest.raises(TunerError, match="can be read two ways"):
            read_settings({"maxTrials": text}, Path("/"))
