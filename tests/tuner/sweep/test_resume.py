import dataclasses
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.standins.rig import on, write_doubler
from tuner.core.plain import from_plain
from tuner.core.tensors import Bounds
from tuner.execution.protocol import FileSet
from tuner.measure.fingerprint import of_files
from tuner.measure.messages import TrialRequest
from tuner.measure.service import Measurer
from tuner.settings import Settings
from tuner.settings.forms import read_settings
from tuner.store.reading import read_cache
from tuner.sweep.existing_cache import resume_command, resumed_settings

ALL = "--tuneBuildRoutes=-.*=*"
MIXED = (ALL, "--tuningSearch=mixed")
GAINS = (on("-a", time=0.8), on("-c", time=0.9))
BEST = {"-a": "on", "-c": "on"}


def drop_last_row(cache):
    cache.write_text("".join(cache.read_text().splitlines(keepends=True)[:-1]))


def test_one_command_starts_resumes_and_reprints(rig, cli):
    rig.script(*GAINS)
    command = rig.sweep(*MIXED, "--continue", "--saveEngine=best.onnx", "--json")
    first = cli(*command, "--maxTrials=2").json
    assert (first["changes"], first["complete"]) == ({"-c": "on"}, False)
    second = cli(*command, "--maxTrials=50").json
    assert (second["changes"], second["complete"]) == (BEST, True)
    cache, engine = rig.cache.read_bytes(), Path("best.onnx").read_bytes()
    Path("best.onnx").unlink()
    assert cli(*command).json == second
    assert (rig.cache.read_bytes(), Path("best.onnx").read_bytes(), len(rig.builds)) == (cache, engine, 5)


def test_the_time_limit_counts_per_invocation_and_each_gets_somewhere(rig, cli):
    rig.script(*GAINS)
    for done in (1, 2, 3):
        summary = cli(*rig.sweep(*MIXED, "--continue", "--tuningTimeOut=0", "--json")).json
        assert (summary["trials"]["ok"], summary["complete"]) == (done, False)
    assert cli("run", "--continue", "--tuningTimeOut=-1", "--json").json["changes"] == BEST


def test_the_time_limit_ends_a_trial_in_flight_without_blaming_it(rig, cli):
    rig.script(on("-c", build="hang"))
    summary = cli(*rig.sweep(ALL, "--tuningTimeOut=3", "--json")).json
    assert (summary["verdict"], sum(summary["trials"].values()), summary["complete"]) == ("unconfirmed", 1, False)


def test_a_sweep_resumes_from_any_folder(rig, cli, monkeypatch, tmp_path):
    np.arange(4, dtype=np.float32).tofile("x.bin")
    cli("run", "--model=model.onnx", ALL, "--loadInputs=x:x.bin", "--saveEngine=out/e", "--maxTrials=1", "--warmUp=0")
    shutil.rmtree("out")
    monkeypatch.chdir(tmp_path)
    assert cli("run", "--continue", "--tuningCacheFile", rig.cache).code == 0
    assert (rig.folder / "out/e").is_file() and not Path("out").exists()


def test_a_moved_folder_with_touched_files_resumes(rig, cli, tmp_path):
    rig.script(*GAINS)
    project = tmp_path / "project"
    (project / "models").mkdir(parents=True)
    write_doubler(project / "models/m.onnx")
    places = [f"--model={project}/models/m.onnx", f"--tuningCacheFile={project}/runs/c", f"--saveEngine={project}/e"]
    cli("run", *places, *MIXED, "--maxTrials=2", "--warmUp=0", "--duration=0")
    moved = project.rename(tmp_path / "moved")
    os.utime(moved / "models/m.onnx", (1, 1))
    summary = cli("run", "--continue", f"--tuningCacheFile={moved}/runs/c", "--maxTrials=9", "--json").json
    assert (summary["changes"], summary["engine"], len(rig.builds)) == (BEST, str(moved / "e"), 5)
    assert not project.exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda rig: write_doubler(rig.model, doc="retrained"), "model"),
        (lambda rig: np.save("x.npy", np.full((1, 4), 3, np.float32)), "samples"),
        (lambda rig: rig.script(version="2"), "back end version (1, now 2)"),
        (lambda rig: rig.script(device="G2"), "device (G1, now G2)"),
        (lambda rig: rig.script(environment={"__LUNOWUD": "-x"}), "environment variable __LUNOWUD"),
        (lambda rig: rig.script(knobs={"-a": ["on", "off"]}), "knob list"),
    ],
)
def test_a_changed_fingerprint_is_refused_by_name(rig, cli, change, named):
    np.save("x.npy", np.arange(4, dtype=np.float32).reshape(1, 4))
    cli(*rig.sweep(ALL, "--loadInputs=x:x.npy", "--maxTrials=1"))
    before = rig.cache.read_bytes()
    change(rig)
    ran = cli("run", "--continue", "--maxTrials=9")
    assert (ran.code, rig.cache.read_bytes()) == (2, before)
    assert f"have changed: {named}" in ran.err


def test_a_new_driver_earns_only_a_note_but_a_new_expression_is_refused(rig, cli):
    rig.script(driver="580")
    cli(*rig.sweep(ALL, "--maxTrials=1"))
    rig.script(driver="590")
    assert "different --tuneBuildRoutes" in cli("run", "--continue", "--tuneBuildRoutes=-a=*").err
    ran = cli("run", "--continue", "--maxTrials=9")
    assert (ran.code, "driver was 580 and is now 590" in ran.err) == (0, True)


def test_a_new_run_never_destroys_a_cache(rig, cli):
    rig.script(*GAINS)
    cli(*rig.sweep(ALL))
    finished = rig.cache.read_bytes()
    assert "set aside" in cli(*rig.sweep(ALL)).err
    assert Path("model.tuning.1.jsonl").read_bytes() == finished
    assert cli("run", "--continue", "--tuningCacheFile=model.tuning.1.jsonl").code == 0
    assert len(rig.builds) == 8
    drop_last_row(rig.cache)
    unfinished = rig.cache.read_bytes()
    refused = cli(*rig.sweep(ALL))
    assert (refused.code, rig.cache.read_bytes()) == (2, unfinished)
    assert "--continue" in refused.err and "--overwrite" in refused.err
    assert (cli(*rig.sweep("--tuneBuildRoutes=-typo=1", "--overwrite")).code, rig.cache.read_bytes()) == (2, unfinished)
    assert (cli(*rig.sweep(ALL, "--overwrite")).code, len(rig.rows("trial"))) == (0, 4)


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda folder: [f.write_text("?") for f in folder.rglob("*.onnx")]])
def test_kept_engines_that_are_gone_or_altered_are_built_checked_and_timed_again(rig, cli, harm):
    rig.script(on("-a", time=0.8))
    cli(*rig.sweep(ALL, "--saveEngine=best.onnx"))
    harm(rig.engines)
    rig.script(on("-a", time=0.5))
    summary = cli("run", "--continue", "--json").json
    assert (summary["speedup"], summary["trials"]["ok"], len(rig.builds)) == (pytest.approx(2), 4, 6)


def test_another_epsilon_judges_the_routes_again_and_builds_only_the_new_pick(rig, cli):
    rig.script(on("-a", time=0.5, error=0.1))
    assert cli(*rig.sweep(ALL, "--accuracyAlgorithm=lInf", "--accuracyThreshold=0.01", "--json")).json["changes"] == {}
    summary = cli("run", "--continue", "--accuracyThreshold=0.2", "--json").json
    assert (summary["verdict"], summary["epsilon"], len(rig.builds)) == ("faster", 0.2, 5)
    assert cli("run", "--continue", "--accuracyThreshold=0.01", "--json").json["verdict"] == "keep-default"


def test_a_newer_format_is_refused_and_left_alone(rig, cli):
    text = json.dumps({"kind": "header", "format_version": 2}) + "\n"
    rig.cache.write_text(text)
    for extra in ([], ["--continue"]):
        ran = cli(*rig.sweep(ALL, *extra))
        assert (ran.code, "Upgrade the tuner" in ran.err, rig.cache.read_text()) == (2, True, text)


def test_times_stay_comparable_after_the_defaults_damaged_line_is_deleted(rig, cli):
    rig.script(on("-c", time=0.25), on("-b", time=1.2), on("-a", time=0.2))
    cli(*rig.sweep(ALL, "--maxTrials=3"))
    header, _, *later, _ = rig.cache.read_text().splitlines(keepends=True)
    rig.cache.write_text("".join([header, *later]))
    assert cli("run", "--continue", "--maxTrials=9", "--json").json["changes"] == {"-a": "on"}
    assert [row["ratio"] for row in rig.rows("trial")] == pytest.approx([0.25, 1.2, 1, 0.2])


def test_a_file_name_that_is_not_utf8_does_not_damage_the_cache(rig, cli):
    name = os.fsdecode(b"caf\xe9.onnx")
    cli(*rig.sweep(ALL, "--maxTrials=1", "--json"))
    cli("run", "--continue", "--maxTrials=2", f"--saveEngine={name}", "--json")
    assert cli("run", "--continue", "--json").json["engine"] == str(rig.folder / name)


def test_the_fingerprint_knows_which_input_holds_which_file_in_any_order():
    files = {f"/{name}": FileSet("/", {name: name}) for name in ("one", "two")}
    written, reordered, swapped = (
        of_files(read_settings({"loadInputs": text}, Path("/")), files)
        for text in ("a:one,b:two", "b:two,a:one", "b:one,a:two")
    )
    assert written == reordered != swapped


def test_a_sweep_of_the_first_release_that_timed_one_shape_is_measured_again_on_all(rig, cli, monkeypatch):
    Path("samples").mkdir()
    for at, batch in enumerate((1, 2, 3)):
        np.savez(f"samples/{at}.npz", x=np.ones((batch, 4), np.float32))
    cli(*rig.sweep(ALL, "--loadInputs=samples", "--maxTrials=1"))
    header, *rows = rig.rows()
    assert header.pop("revision") and header["timed_shapes"] == "x:2x4"
    rig.cache.write_text("".join(json.dumps(row) + "\n" for row in (header | {"timed_shapes": "x:1x4"}, *rows)))
    jobs, submit = [], Measurer.submit
    monkeypatch.setattr(Measurer, "submit", lambda self, job: jobs.append(job) or submit(self, job))
    assert cli("run", "--continue", "--maxTrials=2").code == 0
    trials = [from_plain(job.request, TrialRequest).shared for job in jobs if job.function.endswith("trial:run")]
    assert len(trials) == 2  # the default again, and one more
    for shared in trials:
        assert len(shared.mix) == 3
        assert shared.plan.profiles == ({"x": Bounds((1, 4), (2, 4), (3, 4))},)


def test_the_command_that_resumes_goes_on_retrying():
    assert resume_command(Path("/c"), Settings(retry_failed=True)).endswith(" --retryFailed")


def test_a_warm_start_judges_the_earlier_losses_by_the_new_epsilon(rig, cli):
    rig.script(on("-a", error=0.5))
    rule = ("--tuneBuildRoutes=-a=*", "--accuracyAlgorithm=lInf")
    cli(*rig.sweep(*rule, "--accuracyThreshold=1"))
    cli(*rig.sweep(*rule, "--accuracyThreshold=0.1", f"--warmStart={rig.cache}", "--maxTrials=1"))
    assert [share for _, _, share in rig.rows("prior")[0]["results"]] == pytest.approx([0, 5])


@pytest.mark.parametrize("place", [{"devices": (0, 1)}, {"scheduler": "tcp://127.0.0.1:0"}])
def test_a_sweep_begun_on_one_gpu_can_go_on_with_several(rig, cli, place):
    cli(*rig.sweep("--maxTrials=1"))
    history = read_cache(rig.cache)
    history.adjust(dataclasses.replace(history.settings, device=1))
    assert resumed_settings(history, {}).device == 1
    assert resumed_settings(history, place).device is None
