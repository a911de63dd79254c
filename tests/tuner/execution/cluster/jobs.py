"""Small jobs for testing executors, and ways to run them."""

import os
import signal
import time
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import sha256
from tuner.core.progress import Progress
from tuner.execution.protocol import FileSet, Job


class Notes(Progress):
    def __init__(self):
        super().__init__()
        self.text = ""

    def _write(self, line):
        self.text += line + "\n"


def job(function, inputs=None, time_limit=None, control=None, device=None, **request):
    return Job(f"{__name__}:{function.__name__}", request, inputs or {}, time_limit, control=control, device=device)


def allocator_setting(request, context):
    return os.environ.get("MALLOC_TRIM_THRESHOLD_", "unset")


def file_set(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return FileSet(str(folder), {name: sha256(folder / name) for name in contents})


def drive(executor, until):
    """Wait, while no job ends, for something to hold."""
    deadline = time.monotonic() + 60
    while not until():
        assert executor.wait(0.02) is None
        assert time.monotonic() < deadline, "waited in vain"


def next_ended(executor):
    deadline = time.monotonic() + 60
    while not (ended := executor.wait(1)) and time.monotonic() < deadline:
        pass
    assert ended, "no job ended"
    return ended


def run(executor, one):
    ticket = executor.submit(one)
    ended, outcome = next_ended(executor)
    assert ended == ticket
    return outcome


def run_all(executor, jobs):
    tickets = [executor.submit(one) for one in jobs]
    outcomes = dict(next_ended(executor) for _ in tickets)
    return [outcomes[ticket] for ticket in tickets]


def _worker():
    return os.environ.get("WORKER")


def echo(request, place):
    return {"request": request, "pid": os.getpid(), "worker": _worker()}


def describe(request, place):
    if os.environ.get("BROKEN"):
        raise TunerError("The NVIDIA driver sees no GPU.")
    return {"device": os.environ.get("MODEL", "G1"), "version": "1"}


def copy(request, place):
    sources = [place.locate(path) for path in request["paths"]]
    for number, source in enumerate(sources):
        (place.out / str(number)).mkdir()
        for file in source.rglob("*.*") if source.is_dir() else [source]:
            (place.out / str(number) / file.name).write_bytes(file.read_bytes())
    return {"worker": _worker(), "stamps": [source.stat().st_ctime_ns for source in sources]}


def hold(request, place):
    """Leave a mark named after this process, and wait for the file `go`."""
    folder = Path(request["folder"])
    (folder / f"{_worker()}.{os.getpid()}.held").touch()
    while not (folder / "go").exists():
        time.sleep(0.005)
    return _worker()


def held(folder):
    """The worker and the process of each `hold` that has begun."""
    return [(path.name.split(".")[0], int(path.name.split(".")[1])) for path in folder.glob("*.held")]


def span(request, place):
    started = time.monotonic()
    time.sleep(0.1)
    return [started, time.monotonic(), _worker()]


def crash(request, place):
    if request.get("on", _worker()) == _worker():
        place.begin("building")
        os.kill(os.getpid(), signal.SIGSEGV)
    return _worker()


def refuse(request, place):
    raise TunerError("Give another model.")


def refuse_file(request, place):
    raise TunerError(f"{place.locate(request['path'])} is empty.")


def fill_disk(request, place):
    if request["on"] == _worker():
        raise OSError(28, os.strerror(28))
    return _worker()


def kill_worker(request, place):
    import psutil

    worker = psutil.Process().parent().parent()  # found first, as an orphan's grandparent is some other program
    hold(request, place)
    worker.kill()
    time.sleep(60)
