"""Putting together what a user gave, and refusing combinations that make no sense."""

import os
from dataclasses import replace
from pathlib import Path

from tuner.backends.choice import backend_of, choose_backend
from tuner.core.errors import TunerError
from tuner.core.files import read_text
from tuner.core.plain import Plain
from tuner.data.accuracy.gate import check_settings
from tuner.settings import Settings
from tuner.settings.forms import Given, read_given, relative_to
from tuner.settings.table import FLAGS, TENSORRT_FLAGS
from tuner.settings.yaml_file import read_yaml

# A flag on one side replaces whatever the file has on the others.
_ALTERNATIVES = (
    ({"model"}, {"recording"}, {"workload", "size", "data"}),
    ({"size"}, {"data"}),
    ({"tune_build_routes"}, {"tune_build_route_file"}, {"set_build_route"}),
    ({"profiles"}, {"min_shapes", "opt_shapes", "max_shapes"}),
    ({"devices"}, {"scheduler"}),
)
_EXCLUSIVE = (
    ("model", "workload", "Give --model or --workload, not both."),
    ("tune_build_routes", "set_build_route", "Give --tuneBuildRoutes or --setBuildRoute, not both."),
    *(
        ("load_engine", name, f"--loadEngine runs an engine as it is. Leave out --{FLAGS[name].name}.")
        for name in (
            *("workload", "tune_build_routes", "set_build_route", "tune_precision", "skip_inference", "dry_run"),
            *("tuning_cache_file", "resume", "save_route", "save_model", "warm_start"),
        )
    ),
    *(
        ("recording", name, f"--recording gives the models and their inputs. Leave out --{FLAGS[name].name}.")
        for name in ("model", "workload", "load_engine", "shapes", "load_inputs", "load_ref_outputs", "load_labels")
    ),
    *(
        ("recording", name, f"--{FLAGS[name].name} is for one model, and not for a recording. Leave it out.")
        for name in ("save_model", "save_all_engines", "dump_raw_bindings_to_file")
    ),
    ("resume", "overwrite", "Give --continue or --overwrite, not both."),
    ("devices", "scheduler", "Give --devices or --scheduler, not both."),
    ("devices", "device", "Give --devices or --device, not both."),
    ("scheduler", "timing_cache_file", "Workers cannot share a file. Leave out --timingCacheFile or --scheduler."),
    ("workload", "tune_precision", "--tunePrecision is for your own model. A workload has -workload: knobs."),
    ("set_build_route", "tune_precision", "--setBuildRoute searches nothing. Leave out --tunePrecision."),
    (
        "skip_inference",
        "tune_precision",
        "--skipInference searches nothing. Leave out --tunePrecision, and convert every region with a route such as "
        "--setBuildRoute='-precision:.*=fp16'.",
    ),
    ("skip_inference", "save_route", "--saveRoute records timings, so it cannot go with --skipInference."),
    ("profiles", "min_shapes", "Give minShapes inside each profile."),
    ("profiles", "opt_shapes", "Give optShapes inside each profile."),
    ("profiles", "max_shapes", "Give maxShapes inside each profile."),
)
_NEEDS = (
    ("size", "workload", "--size is for a bundled workload. Give --workload NAME."),
    ("data", "workload", "--data is for a bundled workload. A model's samples go in --loadInputs."),
    ("save_all_engines", "save_engine", "--saveAllEngines names its files after --saveEngine. Give that too."),
    ("retry_failed", "resume", "--retryFailed works on an earlier sweep. Give --continue too."),
)


def gather(plain: Plain, config: str | os.PathLike[str] | None, prefix: str = "") -> Given:
    """Flags over the configuration file, with a route file read into its expression."""
    given = read_given(plain, relative_to(Path.cwd()), prefix)
    if config is not None:
        path = relative_to(Path.cwd())(os.fspath(config))
        given = _under(given, _read_config(path))
        given["config"] = path
    route_file = given.get("tune_build_route_file")
    if route_file:
        if given.get("tune_build_routes") is not None:
            raise TunerError("Give --tuneBuildRoutes or --tuneBuildRouteFile, not both.")
        given["tune_build_routes"] = read_text(route_file, "route file")
    return given


def _read_config(path: Path) -> Given:
    plain = read_yaml(path, "configuration file")
    try:
        given = read_given(plain, relative_to(path.parent))
    except TunerError as error:
        raise TunerError(f"{path}: {error}") from None
    if "config" in given:
        raise TunerError(f"{path}: one configuration file cannot name another. Remove its config key.")
    return given


def _under(flags: Given, file: Given) -> Given:
    replaced: set[str] = set()
    for sides in _ALTERNATIVES:
        if any(side & flags.keys() for side in sides):
            replaced.update(*(side for side in sides if not side & flags.keys()))
    return {name: value for name, value in file.items() if name not in replaced} | flags


def check_combination(settings: Settings) -> None:
    unset = Settings()

    def is_set(name: str) -> bool:
        return bool(getattr(settings, name) != getattr(unset, name))

    def as_typed(message: str) -> str:
        return message.replace("--tunePrecision", next(iter(settings.format_flags), "--tunePrecision"))

    for first, second, message in _EXCLUSIVE:
        if is_set(first) and is_set(second):
            raise TunerError(as_typed(message))
    for name, needed, message in _NEEDS:
        if is_set(name) and not is_set(needed):
            raise TunerError(message)
    if (settings.inf_streams or 1) > 1 and settings.objective_name != "throughput":
        raise TunerError(f"--infStreams is for --objective throughput, not {settings.objective}. Drop one of the two.")
    if settings.recording and settings.objective_name == "p99":
        raise TunerError("A recording is timed by its mean request. Choose another --objective than p99.")
    if settings.skip_inference and settings.asks_about_engine:
        raise TunerError("--skipInference runs nothing, so there is nothing to show or export. Drop one of the two.")
    try:
        check_settings(settings)
    except TunerError as error:
        raise TunerError(as_typed(str(error))) from None


def resolve_backend(settings: Settings) -> tuple[str, str]:
    """The back end's name, and the line that says so."""
    if settings.load_engine and settings.backend == "auto":
        settings = replace(settings, backend=backend_of(settings.load_engine))
    unset = Settings()
    for name, flag in TENSORRT_FLAGS.items():
        if getattr(settings, name) != getattr(unset, name):
            return choose_backend(settings, f"--{flag.name}")
    return choose_backend(settings)
