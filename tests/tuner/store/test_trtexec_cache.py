"""Caches as trtexec writes them. They are made here from its source's format, as no real one is public."""

import json
import shlex

import pytest

from tests.standins.trt_setup import environment, plan_header, run_tuner
from tests.tuner.backends.trt import models
from tests.tuner.backends.trt.commands import trials

EXPRESSION = "-copy_ppg=[on|off] -kgen:tiling=[0|1|2] -slice_fusion=off"
CHECKED = ("--loadInputs=x:x.bin", "--loadRefOutputs=y:y.bin", "--accuracyAlgorithm=lInf", "--accuracyThreshold=0.01")
FLOAT32_EPSILON = 0.009999999776482582


def row(ppg, tiling, time, loss=None, error="", number=0):
    return {
        "iter": number,
        "build_route": f"-copy_ppg={ppg} -kgen:tiling={tiling} -slice_fusion=off",
        "crash": time is None,
        "error_message": error,
        "accuracy_loss": loss if loss is None or isinstance(loss, dict) else {"y": loss},
        "gpu_time": time,
    }


SCAN = [
    row("on", 2, 50.0, 0.0),
    row("on", 0, 25.0, 0.05, "child exited with status 1", number=1),
    row("on", 1, None, error="missing tuning result file", number=2),
    row("off", 2, 40.0, 0.001, number=3),
]


@pytest.fixture
def write(tmp_path):
    def write(rows, flags=CHECKED, search="fast", **fields):
        model = str(tmp_path / "model.onnx")
        argv = ["trtexec", f"--onnx={model}", f"--tuneBuildRoutes={EXPRESSION}", "--saveEngine=best.plan", *flags]
        argv += [f"--tuningSearch={search}", "--warmUp=0", "--duration=0"]
        header = {
            "tuner_version": "stand-in",
            "accuracy_algorithm": "LInf" if CHECKED[2] in flags else "L0",
            "accuracy_parameter": {"atol": 1e-5, "rtol": 1e-5, "epsilon": FLOAT32_EPSILON * (CHECKED[3] in flags)},
            "searching_algorithm": search,
            "command_line": " ".join(argv),
            "default_build_route": "-conv_lowering=on -copy_ppg=on -kgen:tiling=2 -slice_fusion=on",
            "tuning_expr": EXPRESSION,
            "files": {"onnx": model, "save_engine": "best.plan"},
            "argv": argv,
        }
        path = tmp_path / "best_config.json"
        path.write_text("".join(json.dumps(line) + "\n" for line in [header | fields, *rows]))
        return path

    return write


@pytest.fixture
def tuner(tmp_path):
    """Runs on the TensorRT stand-in, beside a model and a sample."""
    models.dense(tmp_path / "model.onnx")
    inputs, outputs = models.dense_sample()
    inputs["x"].tofile(tmp_path / "x.bin")
    outputs["y"].tofile(tmp_path / "y.bin")
    return lambda *words, effects=None: run_tuner(words, tmp_path, environment(gpu_ms=50, effects=effects or {}))


def test_a_cache_of_torch_tensorrt_is_reported_as_one_and_not_offered_to_continue(cli, write):
    cache = write([SCAN[0], SCAN[3]], argv=[], files=None, command_line="", partition_key="0123456789abcdef")
    report = cli("report", cache)
    assert "Torch-TensorRT wrote" in report.out and "--continue" not in report.out and "trtexec" not in report.out
    continued = cli("run", "--continue", f"--tuningCacheFile={cache}")
    assert continued.code == 2 and "Torch-TensorRT wrote it" in continued.err


def test_a_report_ranks_it_and_claims_nothing(cli, write, tmp_path):
    cache = write(SCAN)
    before = cache.read_bytes()
    report = cli("report", cache, "--json", "--html", tmp_path / "r.html", "--csv", tmp_path / "r.csv").json
    assert (report["verdict"], report["backend"], report["speedup"]) == ("unconfirmed", "tensorrt", None)
    assert (report["changes"], report["estimate"]) == ({"-copy_ppg": "off"}, 1.25)
    assert (report["algorithm"], report["epsilon"]) == ("lInf", 0.01)
    assert [each["status"] for each in report["ranking"]] == ["ok", "ok", "inaccurate", "build-failed"]
    assert "not in pairs" in report["notes"][0]
    assert cache.read_bytes() == before
    assert {path.name for path in tmp_path.iterdir()} == {cache.name, "r.html", "r.csv"}


def test_another_epsilon_picks_again_but_another_algorithm_cannot(cli, write):
    cache = write(SCAN)
    assert cli("report", cache, "--json", "--accuracyThreshold=0.1").json["changes"] == {"-kgen:tiling": "0"}
    assert cli("report", cache, "--json", "--accuracyThreshold=1e-4").json["changes"] == {}
    ran = cli("report", cache, "--accuracyAlgorithm=cos")
    assert ran.code == 2 and "recorded only the lInf loss" in ran.err


@pytest.mark.parametrize(
    "doubtful",
    [row("on", 0, 5.0, {"y": None}), row("on", 0, 5.0, 0.001, "child exited with status 1"), row("on", 0, 0.0, 0.0)],
    ids=["NaN", "an earlier sample failed", "no time"],
)
def test_no_epsilon_admits_a_doubtful_row(cli, write, doubtful):
    cache = write([SCAN[0], doubtful])
    assert cli("report", cache, "--json").json["changes"] == {}
    assert cli("report", cache, "--json", "--accuracyThreshold=inf").json["changes"] == {}


def test_a_second_phase_that_counts_from_zero_and_a_torn_row(cli, write):
    cache = write([*SCAN, row("off", 0, 30.0, 0.0), row("on", 2, 50.0, 0.0, number=1)], search="mixed")
    cache.write_text(cache.read_text() + '{"iter":2,"build_rou')
    report = cli("report", cache, "--json").json
    assert report["changes"] == {"-copy_ppg": "off", "-kgen:tiling": "0"}
    assert len({each["iter"] for each in report["ranking"]}) == len(report["ranking"]) == 5


def test_a_sweep_with_no_references_is_said_to_be_unchecked(cli, write):
    cache = write([row("on", 2, 50.0), row("off", 2, 40.0)], flags=())
    report = cli("report", cache, "--json").json
    assert report["epsilon"] is report["loss"] is None
    assert any("checked no route's accuracy" in note for note in report["notes"])
    assert "holds no losses" in cli("report", cache, "--accuracyThreshold=1").err


def test_flags_that_only_trtexec_takes_do_not_stop_a_report(cli, write):
    report = cli("report", write(SCAN, (*CHECKED, "--useDLACore=0", "--memPoolSize=dlaSRAM:1")), "--json").json
    assert report["changes"] == {"-copy_ppg": "off"}
    assert "--useDLACore" in report["notes"][-1]


def test_it_continues_beside_the_file_and_checks_what_trtexec_passed(cli, write, tuner, tmp_path):
    """Under lInf trtexec gives an output of NaN a loss of 0, so its fastest route here is wrong."""
    done = [row("on", 0, 5.0, 0.0), row("on", 1, None, error="missing tuning result file"), row("on", 2, 50.0, 0.0)]
    cache = write(done, (*CHECKED, "--dumpProfile"), search="full")
    before = cache.read_bytes()
    effects = {"-kgen:tiling=0": {"time": 0.1, "nan": True}, "-copy_ppg=off": {"time": 0.8}}
    ran = tuner("run", "--continue", "--tuningCacheFile", cache, "--maxTrials=5", "--json", effects=effects)
    assert ran.returncode == 0, ran.stderr
    summary, continuation = json.loads(ran.stdout), tmp_path / "best_config.json.tuning.jsonl"
    assert (summary["verdict"], summary["changes"]) == ("faster", {"-copy_ppg": "off", "-kgen:tiling": "1"})
    assert summary["speedup"] == pytest.approx(1.25, rel=0.02)
    assert plan_header(tmp_path / "best.plan")["route"] == summary["route"]
    assert summary["cache"] == str(continuation) and cache.read_bytes() == before
    built = [trial["build_route"] for trial in trials(continuation) if not trial["imported"]]
    assert done[1]["build_route"] not in built
    assert f"continued in {continuation}" in cli("report", cache).out


def test_the_command_of_a_new_pick_confirms_it(cli, write, tuner):
    command = cli("report", write(SCAN), "--json", "--accuracyThreshold=0.1").json["next_command"]
    ran = tuner(*shlex.split(command)[1:], "--json", effects={"-kgen:tiling=0": {"time": 0.5, "error": 0.005}})
    assert ran.returncode == 0, ran.stderr
    assert (json.loads(ran.stdout)["verdict"], json.loads(ran.stdout)["changes"]) == ("faster", {"-kgen:tiling": "0"})


@pytest.mark.parametrize(
    ("flags", "fields", "message"),
    [(["--useDLACore=0"], {}, "ran with --useDLACore"), ([], {"tuner_version": "2.19.45"}, "tuner version 2.19.45")],
)
def test_a_sweep_of_other_engines_is_not_continued(write, tuner, tmp_path, flags, fields, message):
    ran = tuner("run", "--continue", "--tuningCacheFile", write(SCAN, (*CHECKED, *flags), **fields))
    assert ran.returncode == 2 and message in ran.stderr
    assert [path.name for path in tmp_path.glob("best*")] == ["best_config.json"]


def test_a_new_sweep_does_not_replace_it(cli, write, rig):
    rig.cache = write(SCAN)
    before = rig.cache.read_bytes()
    assert cli(*rig.sweep()).code == 2
    assert rig.cache.read_bytes() == before
