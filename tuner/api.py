"""The two public functions."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.own_packages import own_packages
from tuner.core.system import require_posix

StrPath = str | os.PathLike[str]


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
    require_posix()
    with own_packages():
        from routes import RouteError
        from tuner.core.progress import Progress
        from tuner.reports.summary import summarise
        from tuner.settings import Settings
        from tuner.settings.gathering import gather
        from tuner.sweep.dry_run import dry_run
        from tuner.sweep.run import run_sweep

        config = settings.pop("config", None)
        given = gather(settings if model is None else {"model": model, **settings}, config)
        try:
            with closing(Progress()) as progress:
                is_dry = given.get("dry_run")
                found = dry_run(Settings(**given), progress) if is_dry else summarise(run_sweep(given, progress))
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
    custom_ops: Sequence[StrPath] = (),
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Open a saved engine with the options that it was tuned with. The result maps input arrays to output arrays.

    Where the model has them, a sequence is a list, a map is a dict, and an absent optional value is None.
    """
    require_posix()
    with own_packages():
        from tuner.backends import BACKENDS
        from tuner.backends.choice import backend_of
        from tuner.settings.forms import read_settings

        plain = {
            "backend": backend,
            "device": device,
            "staticPlugins": static_plugins,
            "dynamicPlugins": dynamic_plugins,
            "versionCompatible": version_compatible,
            "customOps": custom_ops,
        }
        settings = read_settings(plain, Path.cwd())
        name = backend_of(Path(path)) if settings.backend == "auto" else settings.backend
        engine = BACKENDS[name].open(settings).load(Path(path).absolute())
        # Only a runtime that has more than tensors tells the two apart.
        return getattr(engine, "run_with_own_types", engine.run)
