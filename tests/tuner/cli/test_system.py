"""A full disk under the standard streams, and a system that is not POSIX."""

import subprocess
import sys

import pytest

from tuner.cli.main import COMMANDS

BUBBLE = [sys.executable, "-m", "tuner", "bubble", "--stages=2", "--microbatches=2"]
LIKE_WINDOWS = "import signal, sys; sys.modules.update(fcntl=None, resource=None); del signal.SIGHUP\n"


@pytest.mark.parametrize("command", [BUBBLE, [sys.executable, "-m", "tuner", "--help"]])
def test_a_full_disk_under_standard_output_is_one_line(command):
    with open("/dev/full", "w") as full:
        ran = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
        both = subprocess.run(command, stdout=full, stderr=full)
    [line] = ran.stderr.splitlines()
    assert line.startswith("error: Cannot write to standard output: No space left")
    assert (ran.returncode, both.returncode) == (2, 2)


@pytest.mark.parametrize("name", COMMANDS)
def test_on_windows_each_command_names_wsl(name):
    code = LIKE_WINDOWS + "from tuner.cli.main import main; main()"
    ran = subprocess.run([sys.executable, "-c", code, name], capture_output=True, text=True)
    [line] = ran.stderr.splitlines()
    assert (ran.returncode, "WSL" in line) == (2, True)


@pytest.mark.parametrize("function", ["tune", "load_engine"])
def test_on_windows_each_function_names_wsl(function):
    code = LIKE_WINDOWS + f"import tuner\ntry: tuner.{function}('x')\nexcept tuner.TunerError as error: print(error)"
    assert "WSL" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
