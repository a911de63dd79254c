"""One helper process for many tests, since importing ONNX takes longer than a scripted sweep. Workers are real."""

import os
import pkgutil
import sys
from dataclasses import replace

from tuner.execution.launcher import Launcher

PRELOAD = (
    __name__,
    "tuner.measure.jobs.trial",
    "tuner.measure.jobs.block",
    "tuner.measure.jobs.prepare",
    "tuner.measure.jobs.survey",
    "tuner.subject.model",
    "tuner.subject.workload",
)


class WarmLauncher(Launcher):
    def start(self, job, folder, moved=None):
        request = {
            "function": job.function,
            "request": job.request,
            "environment": dict(os.environ),
            "cwd": os.getcwd(),
        }
        preload = (*PRELOAD, "tuner.backends.ort.backend", "tests.standins.scripted")
        super().start(replace(job, function=f"{__name__}:as_if_new", request=request, preload=preload), folder, moved)

    def close(self):
        if self._running:
            super().close()


def as_if_new(wrapped, place):
    """Give the job what a helper started by this test would have had."""
    scratch = os.environ["TMPDIR"]
    os.environ.clear()
    os.environ.update(wrapped["environment"], TMPDIR=scratch)
    os.chdir(wrapped["cwd"])
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return pkgutil.resolve_name(wrapped["function"])(wrapped["request"], place)
