"""A cache or a route file from somebody else is data. It names no host, and writes only what we would write."""

import hashlib
import json
import random
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.standins.rig import on
from tuner.core.files import replacing
from tuner.settings.table import FLAGS

TWO = "--tuneBuildRoutes=-a=*"


@pytest.fixture
def swept(rig, cli):
    rig.script(on("-a", time=0.5))
    assert cli(*rig.sweep(TWO, "--saveEngine=best.onnx", "--saveRoute=route.yaml")).code == 0
    return rig


def rewrite(rig, change):
    rows = rig.rows()
    change(rows)
    rig.cache.write_text("".join(json.dumps(row) + "\n" for row in rows))


def result_in(rows):
    return next(row for row in rows if row["kind"] == "result")


def swap_winner(rig, content, name="engine.onnx"):
    (rig.engines / "iter1" / name).write_text(content)
    sha = hashlib.sha256(content.encode()).hexdigest()
    rewrite(rig, lambda rows: rows[2]["engine_files"].update({name: sha}))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("flag", ["saveEngine", "saveModel", "saveRoute"])
def test_a_stored_path_is_shown_and_never_replaces_a_file_of_another_kind(swept, cli, tmp_path, flag):
    (notes := tmp_path / "notes.onnx").write_text("route: 66\n")
    rewrite(swept, lambda rows: rows[0]["settings"].update({flag: str(notes)}))
    ran = cli("run", "--continue")
    assert (ran.code, notes.read_text()) == (2, "route: 66\n")
    assert f"it writes --{flag} {notes}" in ran.err and f"Give --{flag} yourself" in ran.err
    assert (cli("run", "--continue", f"--{flag}={notes}").code, notes.read_text()) == (2, "route: 66\n")
    notes.unlink()
    assert (cli("run", "--continue", f"--{flag}={notes}").code, cli("run", "--continue").code) == (0, 0)


def test_the_engines_of_every_route_spare_other_files_too(swept, cli, tmp_path):
    (kept := tmp_path / "log.iter2").write_text("mine")
    rewrite(swept, lambda rows: rows[0]["settings"].update(saveEngine=str(tmp_path / "log"), saveAllEngines=True))
    assert (cli("run", "--continue").code, kept.read_text()) == (2, "mine")


def test_a_stored_engine_that_does_not_load_is_built_again_and_not_delivered(swept, cli):
    delivered = Path("best.onnx").read_text()
    swap_winner(swept, "the sender's bytes")
    assert (cli("run", "--continue", "--json").json["verdict"], Path("best.onnx").read_text()) == ("faster", delivered)


@pytest.mark.parametrize("name", ["sitecustomize.py", "engine.py", f"{'0' * 32}.pth"])
def test_a_stored_engine_brings_no_file_of_the_senders_naming(swept, cli, name):
    swap_winner(swept, "import os", name)
    assert (cli("run", "--continue").code, Path(name).exists()) == (0, False)


@pytest.mark.parametrize("key", ["model", "saveEngine"])
def test_a_stored_path_that_no_file_can_have_is_refused(swept, cli, key):
    rewrite(swept, lambda rows: rows[0]["settings"].update({key: "\ud800"}))
    for command in (["run", "--continue"], ["report", swept.cache]):
        ran = cli(*command)
        assert (ran.code, f"{key} holds '\\ud800'" in ran.err) == (2, True)


@pytest.mark.parametrize("key", ["scheduler", "Scheduler", "devices", "warm_start", "overwrite", "tuneBuildRouteFile"])
def test_a_cache_holds_only_the_settings_that_we_store(swept, cli, key):
    rewrite(swept, lambda rows: rows[0]["settings"].update({key: "1"}))
    for command in (["run", "--continue"], ["report", swept.cache]):
        ran = cli(*command)
        assert (ran.code, f"{key!r}, which the tuner never stores" in ran.err) == (2, True)


@pytest.mark.parametrize(
    ("change", "code", "said"),
    [
        (lambda rows: rows[0]["fingerprint"].pop("device"), 2, "these have changed: device"),
        (lambda rows: rows[1].update(ratio=None), 2, "trial 0 has no ratio"),
        (lambda rows: result_in(rows).update(verdict="loaded", finalists=[]), 0, "Faster"),
    ],
)
def test_a_cache_that_no_sweep_could_have_left_is_refused_or_decided_again(swept, cli, change, code, said):
    rewrite(swept, change)
    ran = cli("run", "--continue")
    assert (ran.code, said in ran.out + ran.err) == (code, True), ran.err


def test_stored_code_is_named_before_it_runs_and_a_report_only_names_it(rig, cli):
    Path("loss.py").write_text("import sys\nprint('loaded', file=sys.stderr)\ndef f(a, b): return 0.0")
    cli(*rig.sweep(TWO, "--accuracyFunction=loss.py:f", "--accuracyThreshold=1", "--saveRoute=route.yaml"))
    named = f"the accuracy function {rig.folder}/loss.py:f"
    assert named in cli("report", rig.cache).out and cli("report", rig.cache, "--json").json["code"] == [named]
    Path("loss.py").unlink()
    for command in (["run", "--continue"], ["check", "route.yaml"]):
        said = cli(*command).err
        assert said.index(f"it loads {named}") < said.index("error:")


@pytest.mark.parametrize("is_link", [True, False])
def test_only_what_the_tuner_made_is_deleted_from_its_folder(rig, cli, tmp_path, is_link):
    other = tmp_path / "other" if is_link else rig.engines
    for name in ("work/thesis.tex", "iter7/notes.txt", *["iter1/engine.onnx", "iter9/engine.onnx", "lock"] * is_link):
        (other / name).parent.mkdir(parents=True, exist_ok=True)
        (other / name).write_text("mine")
    before = contents(other)
    if is_link:
        rig.engines.symlink_to(other)
    rig.script(on("-a", time=0.5))
    for flags in ([], [], ["--continue"], ["--overwrite"]):
        assert cli(*rig.sweep(TWO, "--json", *flags)).json["verdict"] == "faster"
    assert before.items() <= contents(other).items()


def test_engines_that_the_first_release_kept_behind_a_link_are_still_used(swept, cli, tmp_path):
    swept.engines.symlink_to(swept.engines.rename(tmp_path / "big disk"))
    assert (cli("run", "--continue", "--json").json["verdict"], len(swept.builds)) == ("faster", 2)


def test_a_file_left_half_written_is_removed_but_not_one_being_written(swept, cli):
    left = [Path(".other.0123abcd.tuner-partial")]
    for path in (*left, Path(".mine.0123abcd.partial")):
        path.write_text("hal")
    with replacing(Path("slow")) as partial:
        partial.write_text("whole")
        cli("run", "--continue")
    assert (list(Path().glob(".*partial")), Path("slow").read_text()) == ([Path(".mine.0123abcd.partial")], "whole")


def test_a_path_with_control_characters_stays_on_its_line_and_its_command_works(rig, cli):
    name = "a\n::error::b\x1b'c.jsonl"
    for command in (["report", name], ["run", f"--model={name}"], ["report", "x", name], ["check", name]):
        ran = cli(*command)
        assert ran.code == 2 and "\n::error" not in ran.err + ran.out
    said = cli("run", f"--model={rig.model}", f"--tuningCacheFile={name}", "--maxTrials=1", "--duration=0").out
    command = next(line for line in said.splitlines() if "--continue" in line).partition("--tuningCacheFile ")[2]
    assert subprocess.run(["bash", "-c", f"test -f {command}"]).returncode == 0


def test_a_reader_that_has_gone_does_not_change_the_exit_code(swept):
    with swept.start("run", "--continue") as tuner:
        tuner.stdout.close()
        assert "Traceback" not in tuner.stderr.read()
    assert tuner.returncode == 0


def places(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from places(value[key], (*path, key))


def mutate(chance, document, settings, outside):
    """Change one field anywhere, or set any setting at all."""
    paths = [str(outside / "victim"), str(outside), "../../outside/victim", "/dev/zero", "tcp://127.0.0.1:1"]
    odd = [None, True, 0, -1, 7, 1e308, "nan", "", "x", "\0", "-a=on", [], [1], {}, {"a": 1}, "faster", "iter0"]
    if chance.random() < 0.4:
        settings[chance.choice(list(FLAGS.values())).name] = chance.choice([*paths, *paths, True, 2])
        return
    *parents, last = chance.choice([path for path in places(document) if path and not isinstance(path[-1], int)])
    for key in parents:
        document = document[key]
    if chance.random() < 0.15:
        del document[last]
    else:
        document[last] = chance.choice(odd + paths)


@pytest.mark.parametrize("seed", range(3))
def test_no_change_to_a_cache_or_a_route_file_crashes_connects_or_harms(swept, cli, tmp_path, monkeypatch, seed):
    connections, codes = [], set()
    monkeypatch.setattr(socket.socket, "connect", lambda self, address: connections.append(address))
    monkeypatch.setattr("tuner.measure.service.Measurer.pace", lambda self: None)
    (outside := tmp_path / "outside").mkdir()
    (outside / "victim").write_text("precious")
    clean = shutil.copytree(swept.folder, tmp_path / "clean")
    chance = random.Random(seed)
    for _ in range(20):
        shutil.rmtree(swept.engines, ignore_errors=True)
        shutil.copytree(clean, swept.folder, dirs_exist_ok=True)
        rewrite(swept, lambda rows: mutate(chance, rows, rows[0]["settings"], outside))
        route = yaml.safe_load(Path("route.yaml").read_text())
        mutate(chance, route, route["settings"], outside)
        Path("route.yaml").write_text(yaml.safe_dump(route))
        limit = "--trialTimeOut=20"
        resume = ["run", "--continue", f"--tuningCacheFile={swept.cache}", limit]
        for command in (
            ["check", "route.yaml", limit],
            ["report", swept.cache, "--html=r.html", "--csv=r.csv"],
            resume,
        ):
            ran = cli(*command)
            assert ran.code in (0, 1, 2) and "Traceback" not in ran.err
            codes.add(ran.code)
        assert ((outside / "victim").read_text(), connections) == ("precious", [])
    assert codes >= {0, 2}
