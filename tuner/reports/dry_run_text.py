"""What a dry run says beside its list of routes."""

import math

from tuner.core.text import duration
from tuner.settings import Settings
from tuner.sweep.dry_run import DryRun
from tuner.sweep.space import is_single

_BASES = {"cache": "By the earlier sweep's trials", "run": "By one run of the model"}


def plan_sentences(found: DryRun, settings: Settings) -> list[str]:
    sentences = []
    if found.recipes:
        sentences.append("Whole-model recipes, such as one format everywhere, are built right after the default.")
    time = found.time
    if time is None:
        if settings.model and not is_single(settings):
            sentences.append("For an estimate of the time, build the default first: run with --maxTrials=1.")
        return sentences
    about = "up to about" if found.search == "adaptive" else "about"
    sentences.append(
        f"{_BASES[time.basis]}, a route takes about {duration(time.seconds_per_route)}, and the sweep {about} "
        f"{duration(time.seconds)} with no time limit."
    )
    needed = math.ceil(time.seconds_for_answer)
    if settings.tuning_time_out and settings.tuning_time_out < needed:
        sentences.append(f"--tuningTimeOut looks too short: a confirmed answer needs about {needed} s.")
    else:
        sentences.append(f"A confirmed answer needs a --tuningTimeOut of about {needed} s or more.")
    return sentences
