"""Which samples a search of precisions may learn from, which are held out to bound its loss, and whether they suffice.

A subject calls `hold_out` once its samples and references are stored, and before it calibrates.
"""

import math
import random
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tuner.core.errors import TunerError
from tuner.core.shapes import format_shape
from tuner.data.accuracy.held_out import HeldOut
from tuner.data.accuracy.limits import LEAST_SAMPLES
from tuner.data.elements import bytes_of, family
from tuner.data.options import DataOptions
from tuner.data.samples.needs import Need, Needs, more_samples
from tuner.data.samples.plan import SamplePlan
from tuner.data.samples.store import read_inputs

_ONE_SEARCHED_IN = 3
"""The bound gains more from a sample than the search does, which compares all its routes on the same ones."""
_ENOUGH_SEARCHED = 3
"""Where samples are few, the search gets so many only once five are held out."""
_LEAST_RUNS = 12
_MAX_DESCRIBED_INPUTS = 2
_OR_NO_BOUND = "or --accuracyConfidence 0 to judge routes on these samples alone"


def hold_out(plan: SamplePlan, settings: DataOptions, folder: Path, *, searches_precision: bool) -> SamplePlan:
    """The plan with its held-out samples, if a bound is called for. `settings` holds any default losses by now."""
    is_asked_for = settings.held_out_samples is not None
    if not settings.accuracy_confidence or not (searches_precision or is_asked_for):
        return plan
    firsts = _first_copies(plan, folder)
    distinct = sorted(set(firsts.values()))
    needs = Needs(plan, settings, folder, distinct)
    count = settings.held_out_samples
    if count is None:
        count = _count_to_hold_out(distinct, needs)
    tested = scattered(distinct, min(count, max(0, len(distinct) - 1)))
    need = needs.unmet(tested)
    if need:
        raise _too_few(need, settings, distinct, repeats=len(firsts) - len(distinct))

    samples = []
    held = set(tested)
    for index, sample in enumerate(plan.samples):
        source = index if sample.cut_from is None else sample.cut_from
        first = firsts.get(source, source)
        samples.append(replace(sample, held_out=first in held, is_repeat=first != index))
    held_out = HeldOut(
        confidence=settings.accuracy_confidence,
        count=count,
        run_length=run_length(len(distinct)),
        shapes=_range_of_shapes(plan, tested),
        answers_in_a_sample=needs.answers_in_a_sample,
        is_function_smooth=needs.is_function_smooth,
    )
    return replace(plan, samples=tuple(samples), held_out=held_out)


def run_length(samples: int) -> int:
    """Neighbours in the user's order may be alike, as the steps of one passage are. So many are kept together."""
    return max(1, min(samples // _LEAST_RUNS, math.isqrt(samples)))


def scattered(samples: Sequence[int], count: int) -> list[int]:
    """The `count` samples to hold out.

    The search takes one run from each stretch of the order, so both sides see all of a sorted set, and few groups are
    cut. A run's place in its stretch is drawn, or an order that repeats could give the search one kind of sample.
    """
    searched_count = len(samples) - count
    runs = math.ceil(searched_count / run_length(len(samples)))
    draw = random.Random(0)
    tested: list[int] = []
    start = 0
    for run in range(runs):
        searched = searched_count * (run + 1) // runs - searched_count * run // runs
        held = count * (run + 1) // runs - count * run // runs
        before = int(draw.random() * (held + 1))
        end = start + held + searched
        tested += [*samples[start : start + before], *samples[start + before + searched : end]]
        start = end
    return tested


def _count_to_hold_out(samples: Sequence[int], needs: Needs) -> int:
    """Two thirds, or as many more as the rule takes."""
    searched = max(1, len(samples) // _ONE_SEARCHED_IN, min(_ENOUGH_SEARCHED, len(samples) - LEAST_SAMPLES))
    most = max(0, len(samples) - 1)
    for count in range(max(0, len(samples) - searched), most):
        if needs.unmet(scattered(samples, count)) is None:
            return count
    return most


def _too_few(need: Need, settings: DataOptions, samples: Sequence[int], repeats: int) -> TunerError:
    given = f"there {'is' if len(samples) == 1 else 'are'} {len(samples):,}"
    if repeats:
        given += f", not counting {repeats:,} that repeat another"
    sure = f"with {100 * settings.accuracy_confidence:g}% confidence"
    if need.samples is None:
        return TunerError(
            f"No number of samples can show that {need.rule} holds on fresh inputs. Give a larger "
            f"--accuracyThreshold, {_OR_NO_BOUND}."
        )
    total = need.samples + 1  # the search needs one too
    if settings.held_out_samples is not None and total <= len(samples):
        return TunerError(
            f"Showing {sure} that {need.rule} holds on fresh inputs takes about {need.samples:,} held-out samples, "
            f"and this sweep holds out {settings.held_out_samples:,}. Start afresh, without --heldOutSamples."
        )
    total = max(total, len(samples) + 1)
    takes = f"{total:,} samples"
    if need.answers:
        takes = f"{need.answers:,} independent answers that the search has not seen, so about {takes} like these"
    if need.lacks_doubt:
        given += ". The model is sure of nearly all of them, and kl comes from the inputs that it doubts"
    return TunerError(
        f"The samples are too few. Showing {sure} that {need.rule} holds on fresh inputs takes {takes}, and {given}. "
        f"{more_samples(settings)}, {_OR_NO_BOUND}."
    )


def _first_copies(plan: SamplePlan, folder: Path) -> dict[int, int]:
    """For each of the user's samples, the first that has the same inputs. A copy shows nothing new."""
    seen: dict[object, int] = {}
    firsts = {}
    for index, sample in enumerate(plan.samples):
        if sample.generated:
            continue
        checksums = []
        for array in read_inputs(folder, index).values():
            if family(array.dtype) == "text":
                checksums.append((array.shape, zlib.crc32(repr(array.tolist()).encode())))
            else:
                checksums.append((array.shape, zlib.crc32(bytes_of(np.asarray(array, order="C")))))
        firsts[index] = seen.setdefault(tuple(checksums), index)
    return firsts


def _range_of_shapes(plan: SamplePlan, tested: Sequence[int]) -> str:
    """Such as 'input_ids 1x12 to 1x128'. Of inputs that vary alike, only the first is named."""
    shapes = [plan.samples[index].input_shapes for index in tested]
    ranges: dict[str, str] = {}
    for name in shapes[0] if shapes else ():
        own = sorted({each[name] for each in shapes if name in each}, key=lambda shape: (math.prod(shape), shape))
        text = " to ".join(dict.fromkeys(map(format_shape, (own[0], own[-1]))))
        ranges.setdefault(text, name)
    return ", ".join(f"{name} {text}" for text, name in list(ranges.items())[:_MAX_DESCRIBED_INPUTS])
