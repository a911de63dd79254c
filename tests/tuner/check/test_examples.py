"""The manual's workflow, the project's own route file, and a route file on each real kind of back end."""

import re
import shlex
import shutil

import yaml

from tests.conftest import ROOT
from tests.standins.trt_setup import environment, run_tuner
from tests.tuner.backends.trt import models
from tests.tuner.check.conftest import FAST_A, edit, found
from tuner.store.route_file import read_route


def test_the_workflow_resumes_in_a_new_checkout_and_checks_its_route(rig, cli, tmp_path, monkeypatch):
    [workflow] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)
    steps = [step for job in yaml.safe_load(workflow)["jobs"].values() for step in job["steps"]]
    check, tune = (shlex.split(step["run"])[1:] for step in steps if step.get("run", "").startswith("tuner "))
    [kept] = {step["with"]["path"] for step in steps if step.get("uses", "").startswith("actions/cache")}
    rig.script(FAST_A)

    def check_out(name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        shutil.copy(rig.model, ".")
        settings = {"model": "model.onnx", "tuneBuildRoutes": "-a=* -c=*", "warmUp": 0, "duration": 0}
        (tmp_path / name / "tuner.yaml").write_text(yaml.safe_dump(settings))

    check_out("monday")
    assert cli(*tune, "--maxTrials=2").code == 0
    check_out("tuesday")
    shutil.move(tmp_path / "monday" / kept, kept)
    shutil.rmtree(tmp_path / "monday")
    assert cli(*tune, "--maxTrials=3").code == 0
    assert rig.builds == ["-a=off -c=off", "-a=off -c=on", "-a=on -c=off"]
    assert found(cli(*check, "--json")) == (0, "pass", [])
    assert str(read_route(tmp_path / "tuesday/ci/route.yaml").route) == "-a=on"


def test_the_projects_own_route_still_builds_exactly(cli, tmp_path):
    """scripts/gate checks its speed."""
    saved = yaml.safe_load((ROOT / "configs/knapsack.route.yaml").read_text())
    assert read_route(ROOT / "configs/knapsack.route.yaml").measured.speedup > 2
    (tmp_path / "route.yaml").write_text(yaml.safe_dump(saved | {"measured": {"verdict": "built"}}))
    ran = cli("check", tmp_path / "route.yaml", "--json")
    assert (found(ran), ran.json["files"][0]["loss"]) == ((0, "pass", []), {"next_row": 0})


def test_a_precision_route_is_calibrated_again_and_held_to_its_epsilon(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/fixtures/v1/model.onnx", ".")
    flags = ["--setBuildRoute=-precision:matmul_16x16:0=int8", "--accuracyAlgorithm=relL2", "--accuracyThreshold=0.25"]
    ran = cli("run", "--model=model.onnx", "--backend=onnxruntime", "--warmUp=0", "--saveRoute=route.yaml", *flags)
    assert ran.code == 0, ran.err
    ran = cli("check", "route.yaml", "--json")
    assert found(ran) == (0, "pass", []) and ran.json["files"][0]["loss"]["y"] > 1e-4
    edit(tmp_path / "route.yaml", "accuracyThreshold: 0.25", "accuracyThreshold: 1e-4")
    assert found(cli("check", "route.yaml", "--json")) == (1, "regression", ["inaccurate"])


def test_a_tensorrt_update_that_takes_the_gain_is_caught(tmp_path):
    models.dense(tmp_path / "model.onnx")
    flags = ["--tuneBuildRoutes=-copy_ppg=*", "--warmUp=0", "--duration=0", "--saveRoute=route.yaml"]
    env = environment(effects={"-copy_ppg=off": {"time": 0.7}})
    ran = run_tuner(["run", "--model=model.onnx", *flags], tmp_path, env)
    assert ran.returncode == 0, ran.stderr
    ran = run_tuner(["check", "route.yaml"], tmp_path, environment())
    assert (ran.returncode, "speedup-fell" in ran.stdout, "on tensorrt" in ran.stdout) == (1, True, True)
