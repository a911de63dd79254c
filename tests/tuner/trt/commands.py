"""Running `tuner` as a user would, and reading what it leaves."""

import json

from tests.standins.trt_setup import run_tuner

QUICK = ["--warmUp=0", "--duration=0"]


def tune(folder, env, *flags, code=0):
    """The JSON summary of `tuner run`."""
    done = run_tuner(["run", "--json", *flags], folder, env)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def trials(cache):
    rows = map(json.loads, cache.read_text().splitlines())
    return [row for row in rows if row["kind"] == "trial"]
