"""Running the builder on a configured network, and judging what it says."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from polygraphy.exception import PolygraphyException

from tuner.backends.families import native_route
from tuner.backends.trt import route_proof
from tuner.backends.trt.library import Library, Log, package_name
from tuner.backends.trt.network import Parsed, import_polygraphy
from tuner.core.errors import BuildError, TunerError
from tuner.core.files import write_error

_RTX_ADVICE = {
    "status == CUDA_SUCCESS": "This build called CUDA, as one with --refit or --stripWeights does. Run it on a GPU."
}


def compile_plan(
    library: Library,
    parsed: Parsed,
    config: Any,
    route: Mapping[str, str],
    path: Path,
    excused: frozenset[str] = frozenset(),
) -> tuple[str, ...]:
    """Writes the plan to `path`, and gives the notes. The compiler may ignore the `excused` options."""
    if has_route := bool(native_route(route)):
        route_proof.set_route(config, route)
    with (
        library.logging() as log,
        route_proof.watching_raw_output(log, excused) if has_route else contextlib.nullcontext(),
    ):
        try:
            plan = import_polygraphy(library).engine_bytes_from_network((parsed.builder, parsed.network), config)
        except PolygraphyException:
            raise _build_failure(library, log) from None
    notes = route_proof.judge(log) if has_route else ()
    try:
        path.write_bytes(plan)
    except OSError as error:
        raise write_error(path, error) from None
    return notes


def _build_failure(library: Library, log: Log) -> TunerError:
    message = f"{library.edition.title} built no engine: {log.reason}."
    lean, whole = map(package_name, ("tensorrt-lean", library.edition.backend))
    # No route is to blame for these, so they stop the sweep.
    broken_install = {
        "load library: libnvinfer_lean": f"--versionCompatible needs `pip install {lean}`, of TensorRT's version.",
        "load library: libnvinfer_builder_resource": f"Install all of it: `pip install --force-reinstall {whole}`.",
    }
    if repair := log.advice(broken_install):
        return TunerError(message + repair)
    return BuildError(message + log.advice(_RTX_ADVICE if library.edition.is_rtx else {}))
