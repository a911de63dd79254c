"""The two public functions."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tuner.errors import TunerError
from tuner.own_packages import own_packages
from tuner.tensors import Runner

StrPath = str | os.PathLike[str]
_ENGINE_STARTS = {b"ftrt": "tensorrt", b"ptrt": "tensorrt", b"vtrt": "tensorrt-rtx"}


class _Fields(dict[str, Any]):
    """A dictionary whose keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def tune(model: StrPath | None = None, **settings: Any) -> dict[str, Any]:
    """Do what `tuner run` does, and return the fields of its JSON summary.

    The settings are the flags' names, as they are (`maxTrials`) or in snake case (`max_trials`); `--continue` is
    `resume`. Bad input raises TunerError. A sweep in which no route passes returns the verdict `failed`.
    """
    with own_packages():
        from routes import RouteError
        from tuner.progress import Progress
        from tuner.settings import Settings
        from tuner.settings.gathering import gather
        from tuner.sweep.dry_run import dry_run
        from tuner.sweep.run import run_sweep

        config = settings.pop("config", None)
        given = gather(settings if model is None else {"model": model, **settings}, config)
        try:
            with closing(Progress()) as progress:
                found = dry_run(Settings(**given), progress) if given.get("dry_run") else run_sweep(given, progress)
        except RouteError as error:
            raise TunerError(str(error)) from None
        return _Fields(
            {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(found).items()}
        )


def load_engine(
    path: StrPath,
    *,
    backend: str = "auto",
    device: int | None = None,
    static_plugins: Sequence[StrPath] = (),
    dynamic_plugins: Sequence[StrPath] = (),
    version_compatible: bool = False,
) -> Runner:
    """Open a saved engine with the options that it was tuned with. The result maps input arrays to output arrays."""
    with own_packages():
        from tuner.backends import BACKENDS
        from tuner.settings.forms import read_settings

        plain = {
            "backend": backend,
            "device": device,
            "staticPlugins": static_plugins,
            "dynamicPlugins": dynamic_plugins,
            "versionCompatible": version_compatible,
        }
        settings = read_settings(plain, Path.cwd())
        name = _backend_of(Path(path)) if settings.backend == "auto" else settings.backend
        return BACKENDS[name].open(settings).load(Path(path).absolute()).run


def _backend_of(engine: Path) -> str:
    try:
        with engine.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise TunerError(f"Cannot read the engine {engine}: {error.strerror}. Check the path.") from None
    is_plan = engine.suffix in (".plan", ".engine", ".trt") and not start.startswith(b"\x08")  # as ONNX files do
    return _ENGINE_STARTS.get(start, "tensorrt" if is_plan else "onnxruntime")
