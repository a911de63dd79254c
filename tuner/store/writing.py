"""Starting a cache and appending to it. A row is on the disk, whole, before the sweep acts on it."""

import contextlib
import os
import shlex
from collections.abc import Iterable
from pathlib import Path

from routes.space import Space
from tuner.core.files import write_error, write_text
from tuner.core.flag import Role
from tuner.core.plain import Plain, to_json
from tuner.data.accuracy.rules import general_algorithm
from tuner.settings import Settings
from tuner.settings.arguments import write_arguments
from tuner.settings.forms import write_settings
from tuner.store.history import History
from tuner.store.migrations.revisions import REVISION
from tuner.store.region_names import signatures_of
from tuner.store.rows import FORMAT_VERSION, Header, Row
from tuner.subject.protocol import Preparation

TRTEXEC_ALGORITHMS = {"l0": "L0", "l1": "L1", "l2": "L2", "lInf": "LInf", "cos": "Cosine", "relL2": "RelL2"}


def stored_settings(settings: Settings) -> Plain:
    return write_settings(settings, roles=(Role.SWEEP, Role.ADJUSTABLE))


def make_header(
    path: Path, settings: Settings, space: Space, expression: str, prepared: Preparation, fingerprint: dict[str, str]
) -> Header:
    plain = stored_settings(settings)
    argv = ["tuner", "run", *write_arguments(plain)]
    algorithm = "relL2" if settings.accuracy_threshold is None else general_algorithm(settings)
    plan = prepared.plan
    return Header(
        format_version=FORMAT_VERSION,
        tuner_version=space.knobs.version,
        accuracy_algorithm=TRTEXEC_ALGORITHMS.get(algorithm, algorithm),
        accuracy_parameter={
            "atol": 1e-5 if settings.atol is None else settings.atol,
            "rtol": 1e-5 if settings.rtol is None else settings.rtol,
            "epsilon": settings.accuracy_threshold,
        },
        searching_algorithm=settings.tuning_search or "fast",
        command_line=shlex.join(argv),
        default_build_route=str(space.baseline),
        tuning_expr=expression,
        files={
            "onnx": plain.get("model"),
            "save_engine": plain.get("saveEngine"),
            "inputs": plain.get("loadInputs", []),
            "ref_outputs": plain.get("loadRefOutputs", []),
        },
        argv=argv,
        settings=plain,
        folder=str(path.parent),
        fingerprint=fingerprint,
        driver=prepared.platform.driver,
        reference=None if settings.skip_inference else plan.reference,
        reduced_precision=prepared.reduced_precision,
        timed_shapes=plan.samples[plan.timed].shapes if plan.samples else "",
        revision=REVISION,
        regions=signatures_of(space.baseline, prepared.regions),
        notes=prepared.notes,
    )


def create(path: Path, header: Header, rows: Iterable[Row]) -> History:
    history = History(path, header)
    lines = [_line(header)]
    for row in rows:
        history.apply(row)
        lines.append(_line(row))
    write_text(path, "".join(lines))
    history.intact_bytes = sum(map(len, lines))
    return history


def append(history: History, row: Row) -> None:
    """Drops a torn last line first. A failed write leaves the file as it was."""
    data = _line(row).encode()
    try:
        with open(history.path, "r+b", buffering=0) as file:
            file.seek(history.intact_bytes - 1)
            if file.read(1) != b"\n":
                data = b"\n" + data
            file.truncate()
            try:
                rest = memoryview(data)
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(history.intact_bytes)
                raise
    except OSError as error:
        raise write_error(history.path, error) from None
    history.intact_bytes += len(data)
    history.apply(row)


def _line(row: Row) -> str:
    return to_json(row) + "\n"
