"""The package as users get it: installed outside the checkout, and run beside modules of their own."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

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


def run(*command, cwd, env=None, code=0):
    # A checkout on the path would hide the installed copy.
    env = {name: value for name, value in (env or os.environ).items() if name != "PYTHONPATH"}
    ran = subprocess.run([str(word) for word in command], cwd=cwd, env=env, capture_output=True, text=True)
    assert ran.returncode == code, ran.stderr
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
        assert run(python, "-c", USER_SCRIPT, cwd=work) == "unconfirmed user user\n"


def runtime_wheel(folder, name, version, package="onnxruntime"):
    """Like the real ones, it owns `package` whatever its name."""
    info, path = f"{name}-{version}.dist-info", folder / f"{name}-{version}-py3-none-any.whl"
    files = {
        f"{package}/__init__.py": f"{name} {version}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"]))
    return path


@pytest.fixture
def gpu_user(tmp_path):
    """Gives the packages and the variables of an environment with that onnxruntime-gpu, and newer ones on offer."""

    def gpu_user(version):
        venv.create(tmp_path / "venv", symlinks=True)
        packages, borrowed, offered = next(tmp_path.glob("venv/lib/*/site-packages")), tmp_path / "b", tmp_path / "o"
        borrowed.mkdir()
        offered.mkdir()
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if not path.name.startswith(("onnxruntime", "tuner")):
                (borrowed / path.name).symlink_to(path)
        (packages / "borrowed.pth").write_text(str(borrowed))
        shutil.unpack_archive(runtime_wheel(tmp_path, "onnxruntime_gpu", version), packages, "zip")
        for name in ("onnxruntime", "onnxruntime_gpu"):
            runtime_wheel(offered, name, "100.0")
        kept = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
        # For the last two, pip takes "0" to mean no isolation and no compiling.
        offline = {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",
            "PIP_NO_COMPILE": "0",
        }
        return packages, kept | offline | {"PIP_FIND_LINKS": str(offered), "PYTHON": str(tmp_path / "venv/bin/python")}

    return gpu_user


def test_installing_beside_onnxruntime_gpu_leaves_it_alone_where_a_plain_install_overwrites_it(gpu_user, tmp_path):
    packages, variables = gpu_user("99.0")
    run(ROOT / "scripts/setup", "--beside-gpu", "cluster", cwd=tmp_path, env=variables)
    assert (packages / "onnxruntime/__init__.py").read_text() == "onnxruntime_gpu 99.0"
    [installed] = metadata.distributions(name="tuner", path=[str(packages)])
    assert [need.partition(">")[0] for need in installed.requires if "onnxruntime" in need] == ["onnxruntime-gpu"]
    assert (packages / "tuner/backends/trt/knobs-11.3.json").is_file() and (tmp_path / "venv/bin/tuner").is_file()

    run(variables["PYTHON"], "-m", "pip", "install", ROOT, cwd=tmp_path, env=variables)
    assert (packages / "onnxruntime/__init__.py").read_text() == "onnxruntime 100.0"


def test_a_tensorrt_that_is_there_is_never_replaced(gpu_user, tmp_path):
    package = "tensorrt_libs"
    packages, variables = gpu_user("99.0")
    shutil.unpack_archive(runtime_wheel(tmp_path, "tensorrt_cu12", "10.3.0", package), packages, "zip")
    runtime_wheel(Path(variables["PIP_FIND_LINKS"]), "tensorrt", "11.4", package)
    for name in ("cuda_bindings", "nvidia_ml_py"):
        runtime_wheel(Path(variables["PIP_FIND_LINKS"]), name, "13.99", f"offered_{name}")
    run(ROOT / "scripts/setup", "--beside-gpu", "tensorrt", cwd=tmp_path, env=variables)
    assert (packages / package / "__init__.py").read_text() == "tensorrt_cu12 10.3.0"

    shutil.rmtree(packages / package)
    run(ROOT / "scripts/setup", "--beside-gpu", "tensorrt", cwd=tmp_path, env=variables)
    assert (packages / package / "__init__.py").read_text() == "tensorrt 11.4"


def test_an_onnxruntime_gpu_that_is_too_old_is_not_upgraded_unasked(gpu_user, tmp_path):
    packages, variables = gpu_user("1.0")
    assert "onnxruntime-gpu==1.0" in run(ROOT / "scripts/setup", "--beside-gpu", cwd=tmp_path, env=variables, code=2)
    assert (packages / "onnxruntime/__init__.py").read_text() == "onnxruntime_gpu 1.0"
    assert not (packages / "tuner").exists()
