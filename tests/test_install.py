"""The package as users get it: installed outside the checkout, and run beside modules of their own."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.conftest import ROOT

QUICK = "--backend=onnxruntime --workload=knapsack --size=small --maxTrials=2 --warmUp=0 --duration=0 --json"
USER_SCRIPT = """
import routes, workloads, tuner
result = tuner.tune(workload="knapsack", size="small", backend="onnxruntime", max_trials=1, warm_up=0, overwrite=True)
tuner.load_engine(result["engine"])
import routes as after
print(result["verdict"], after.OWNER, workloads.OWNER)
"""


def run(*command, cwd):
    ran = subprocess.run([str(word) for word in command], cwd=cwd, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_beside_the_users_own_routes_and_workloads(tmp_path, source):
    copy, home, work = tmp_path / "copy", tmp_path / "venv", tmp_path / "work"
    for package in ("routes", "tuner", "workloads"):
        shutil.copytree(ROOT / package, copy / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    # The dependencies are borrowed, so that nothing is downloaded. The checkout is not among them.
    next(home.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=copy)
        [target] = copy.glob("dist/*.whl")
    else:
        run("git", "init", "-q", cwd=copy)
        run("git", "add", ".", cwd=copy)
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "Copy", cwd=copy)
        target = f"git+file://{copy}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    run(python, "-m", "pip", "install", *offline, target, cwd=tmp_path)
    shutil.rmtree(copy)

    (work / "workloads").mkdir(parents=True)
    (work / "routes.py").write_text("OWNER = 'user'")
    (work / "workloads/__init__.py").write_text("OWNER = 'user'")
    assert run(python, "-c", "import tuner; print(tuner.__file__)", cwd=work).startswith(str(home))
    command = [home / "bin/tuner"] if source == "wheel" else [python, "-m", "tuner"]
    assert sum(json.loads(run(*command, "run", *QUICK.split(), cwd=work))["trials"].values()) == 2
    if source == "wheel":
        assert "-copy_ppg" in run(*command, "knobs", "--backend=tensorrt", cwd=work)
    else:
        assert run(python, "-c", USER_SCRIPT, cwd=work) == "keep-default user user\n"
