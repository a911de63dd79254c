"""From the shape flags and the samples' own shapes to whole profiles and the shape to time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.backends import traits_of
from tuner.core.errors import TunerError
from tuner.core.shapes import (
    Shapes,
    example_flag,
    format_dims,
    format_shape,
    format_shapes,
    is_dynamic,
    parse_shapes,
)
from tuner.core.tensors import Bounds, Profile, Shape, TensorSpec
from tuner.data.names import brief_names, brief_shapes
from tuner.data.options import DataOptions
from tuner.data.samples.dimensions import Dimensions, shape_from_symbols, symbol_sizes
from tuner.data.samples.mix import traffic_mix

_FLAGS = ("--minShapes", "--optShapes", "--maxShapes")


@dataclass(frozen=True)
class Resolved:
    """Whole profiles, and the shapes to time."""

    profiles: tuple[Profile, ...]
    timed: Shapes
    mix: tuple[tuple[int, float], ...]
    """As in `SamplePlan`. Empty where no sample has the timed shapes."""
    notes: tuple[str, ...]


class _Stated(NamedTuple):
    """What the flags say of one profile, in the order of `_FLAGS`. Any input may be missing from each."""

    min: Shapes
    opt: Shapes
    max: Shapes

    def takes(self, shapes: Shapes) -> bool:
        return _within(self.min, self.max, shapes)


def corners(profile: Profile) -> list[Shapes]:
    """The opt, min and max shapes."""
    opt, least, most = {}, {}, {}
    for name, bounds in profile.items():
        opt[name], least[name], most[name] = bounds.opt, bounds.min, bounds.max
    return [opt, least, most]


def _at_most(low: Shape, high: Shape) -> bool:
    return len(low) == len(high) and all(a <= b for a, b in zip(low, high, strict=True))


def _between(low: Shape, shape: Shape, high: Shape) -> bool:
    return _at_most(low, shape) and _at_most(shape, high)


def _first(*shapes: Shape | None) -> Shape | None:
    for shape in shapes:
        if shape is not None:
            return shape
    return None


def _outside(profile: Profile, shapes: Shapes) -> str | None:
    for name, bounds in profile.items():
        if not _between(bounds.min, shapes[name], bounds.max):
            span = f"{format_shape(bounds.min)} to {format_shape(bounds.max)}"
            return f"gives {name!r} the shape {format_shape(shapes[name])}, outside its profile of {span}"
    return None


def _within(low: Shapes, high: Shapes, shapes: Shapes) -> bool:
    """Any input may be missing from the bounds or the shapes."""
    return all(_between(low.get(name, own), own, high.get(name, own)) for name, own in shapes.items())


class ShapeFlags:
    """What the flags say of the dynamic inputs. An input that a flag omits follows those that share its symbols."""

    def __init__(self, settings: DataOptions, inputs: Sequence[TensorSpec]) -> None:
        self._inputs = inputs
        self._dynamic = [spec for spec in inputs if is_dynamic(spec)]
        self._timed = self._read(settings.shapes, "--shapes")
        self._profiles = []
        for given in settings.all_profiles:
            self._profiles.append(_Stated(*map(self._read, (given.min, given.opt, given.max), _FLAGS)))
        self._used = settings.use_profile
        self._takes_any_shape = traits_of(settings.backend).takes_any_shape
        if self._used >= len(self._profiles):
            raise TunerError(f"--useProfile={self._used} names no profile. The last is {len(self._profiles) - 1}.")
        for stated in self._profiles:
            _check_order(stated)

    def _read(self, text: str | None, flag: str) -> Shapes:
        shapes = parse_shapes(text, flag, self._inputs)
        sizes = symbol_sizes(self._dynamic, shapes)
        implied = {}
        for spec in self._dynamic:
            shape = shape_from_symbols(spec, sizes)
            if shape is not None:
                implied[spec.name] = shape
        return implied | shapes

    def for_raw_file(self, spec: TensorSpec, beside: Mapping[str, Shape]) -> Shape:
        """The shape of a file that does not know its own, given the shapes of those in its sample that do."""
        stated = self._profiles[self._used]
        flagged = stated.min | stated.max | stated.opt | self._timed
        own = flagged.get(spec.name)
        if own is not None and spec.is_shape:
            own = (len(own),)
        from_its_sample = shape_from_symbols(spec, symbol_sizes(self._inputs, beside))
        from_both = shape_from_symbols(spec, symbol_sizes(self._inputs, {**flagged, **beside}), batch=1)
        shape = _first(from_its_sample, own, from_both)
        if shape is None:
            raise self._unknown([spec], flagged)
        return shape

    def check_stated_bounds(self, number: int, shapes: Shapes) -> None:
        """Refuse a sample that is outside every profile before its tensors are read."""
        shapes = {spec.name: shapes[spec.name] for spec in self._dynamic if not spec.is_shape}
        if any(stated.takes(shapes) for stated in self._profiles):
            return
        stated = self._profiles[self._used]
        for name, shape in shapes.items():
            if not _at_most(stated.min.get(name, shape), shape):
                flag, bound = "--minShapes", stated.min[name]
            elif not _at_most(shape, stated.max.get(name, shape)):
                flag, bound = "--maxShapes", stated.max[name]
            else:
                continue
            raise TunerError(
                f"Sample {number} gives {name!r} the shape {format_shape(shape)}, outside {flag} "
                f"{format_shapes({name: bound})}. Widen that flag."
            )

    def resolve(self, samples: Sequence[Shapes]) -> Resolved:
        notes: list[str] = []
        given = self._profiles[self._used]
        dimensions = Dimensions(self._dynamic, samples)
        mix = self._mix(samples)
        if samples:
            timed = self._timed_among(samples, mix, dimensions)
            used = self._fill(given, timed, samples, dimensions, notes, is_used=True)
        else:
            used = self._fill(given, self._timed, (), dimensions, notes, is_used=True)
            timed = corners(used)[0] | self._timed
        problem = _outside(used, timed)
        if problem:
            raise TunerError(f"--shapes {problem}. Change it, or widen --minShapes and --maxShapes.")
        profiles = []
        for number, stated in enumerate(self._profiles):
            if number == self._used:
                profiles.append(used)
            else:
                profiles.append(self._fill(stated, timed, (), dimensions, notes, is_used=False))
        for number, shapes in enumerate(samples):
            if all(_outside(profile, shapes) for profile in profiles):
                raise TunerError(f"Sample {number} {_outside(used, shapes)}. Widen --minShapes and --maxShapes.")
        if not self._dynamic:
            profiles = []
        return Resolved(tuple(profiles), timed, mix, tuple(dict.fromkeys(notes)))

    def _mix(self, samples: Sequence[Shapes]) -> tuple[tuple[int, float], ...]:
        """Of the samples within the profile in use, or the most typical of those with the shapes that a flag names."""
        stated = self._profiles[self._used]
        named = self._timed or stated.opt
        low, high = stated.min | named, stated.max | named
        fitting = {index: shapes for index, shapes in enumerate(samples) if _within(low, high, shapes)}
        if not fitting:
            return ()
        mix = traffic_mix(fitting)
        if named:
            return ((mix[0][0], 1.0),)
        return mix

    def _timed_among(
        self, samples: Sequence[Shapes], mix: Sequence[tuple[int, float]], dimensions: Dimensions
    ) -> Shapes:
        """The most typical sample's shapes, changed as far as the flags demand where no sample fits them."""
        if mix:
            return samples[mix[0][0]]
        stated = self._profiles[self._used]
        typical, _ = traffic_mix(dict(enumerate(samples)))[0]
        return dimensions.complete(stated.opt | self._timed, _clamped(samples[typical], stated.min, stated.max))

    def _fill(
        self,
        given: _Stated,
        timed: Shapes,
        samples: Sequence[Shapes],
        dimensions: Dimensions,
        notes: list[str],
        *,
        is_used: bool,
    ) -> Profile:
        profile: Profile = {}
        for spec in self._dynamic:
            name = spec.name
            low, opt, high = given.min.get(name), given.opt.get(name), given.max.get(name)
            if samples:
                seen = [shapes[name] for shapes in (timed, *samples)]
                profile[name] = _around(name, low, opt, high, seen)
                continue
            # trtexec's rule, except that a missing bound also takes in --shapes.
            middle = _first(opt, high, low, timed.get(name))
            if middle is not None:
                seen = [timed[name]] if is_used and name in timed else []
                profile[name] = _around(name, low, middle, high, seen)
        self._fill_unnamed(profile, notes)
        in_order = {spec.name: profile[spec.name] for spec in self._dynamic}
        profile = _as_calls(in_order, given, dimensions)
        if any(given) or not self._takes_any_shape:
            notes += _notes_on_filling(profile, given)
        return profile

    def _fill_unnamed(self, profile: Profile, notes: list[str]) -> None:
        opt, low, high = (symbol_sizes(self._dynamic, shapes) for shapes in corners(profile))
        unknown, guessed = [], []
        for spec in self._dynamic:
            if spec.name in profile:
                continue
            least, middle, most = (shape_from_symbols(spec, sizes, batch=1) for sizes in (low, opt, high))
            if least and middle and most:
                profile[spec.name] = Bounds(least, middle, most)
            else:
                unknown.append(spec)
            if shape_from_symbols(spec, opt) is None:
                guessed.append(spec.name)
        if unknown:
            raise self._unknown(unknown, corners(profile)[0])
        if guessed:
            notes.append(f"The batch size of {brief_names(guessed)} is taken as 1. Give --shapes to tune another.")

    def _unknown(self, specs: Sequence[TensorSpec], known: Shapes) -> TunerError:
        spec = specs[0]
        what = "is a shape input, whose values are" if spec.is_shape else f"is {format_dims(spec)}, so its shape is"
        return TunerError(
            f"The input {spec.name!r} {what} not known. "
            f"Give the sizes that you use, as in {example_flag('--shapes', self._dynamic, known)}"
        )


def _check_order(stated: _Stated) -> None:
    for low, high in ((0, 1), (1, 2), (0, 2)):
        for name, shape in stated[low].items():
            if name in stated[high] and not _at_most(shape, stated[high][name]):
                raise TunerError(
                    f"{_FLAGS[low]} {format_shapes({name: shape})} does not fit within {_FLAGS[high]} "
                    f"{format_shapes({name: stated[high][name]})}. Keep min ≤ opt ≤ max on every axis."
                )


def _notes_on_filling(profile: Profile, given: _Stated) -> list[str]:
    """Nothing need be said where the user gave no bounds, and the engine takes just one shape."""
    opt, least, most = corners(profile)
    if least == most and not any(given):
        return []
    notes = []
    for flag, shapes, stated in zip(_FLAGS, (least, opt, most), given, strict=True):
        filled = {name: shape for name, shape in shapes.items() if name not in stated}
        if filled:
            notes.append(f"{flag} is taken as {brief_shapes(filled, stated)}.")
    return notes


def _clamped(shapes: Shapes, low: Shapes, high: Shapes) -> Shapes:
    clamped = {}
    for name, shape in shapes.items():
        raised = tuple(map(max, shape, low.get(name, shape)))
        clamped[name] = tuple(map(min, raised, high.get(name, raised)))
    return clamped


def _as_calls(profile: Profile, given: _Stated, dimensions: Dimensions) -> Profile:
    """Each input's own extremes may not go together: a mask is as long as the longest past and prompt combined.

    Bounds only widen, so whatever the profile took in, it still does.
    """
    opt, least, most = corners(profile)
    lower = dimensions.complete(given.min, least)
    higher = dimensions.complete(given.max, most)
    for name in profile:
        least[name] = tuple(map(min, least[name], lower[name]))
        most[name] = tuple(map(max, most[name], higher[name]))
    opt = _clamped(dimensions.complete(given.opt, opt), least, most)
    return {name: Bounds(least[name], opt[name], most[name]) for name in profile}


def _around(name: str, low: Shape | None, opt: Shape | None, high: Shape | None, seen: list[Shape]) -> Bounds:
    """Missing bounds take in every shape seen. A missing opt is the first of them that lies within the bounds."""
    shapes = seen + [shape for shape in (low, opt, high) if shape is not None]
    if len(set(map(len, shapes))) > 1:
        raise TunerError(f"The samples and shape flags give {name!r} different ranks. An engine takes only one.")
    least = low or tuple(map(min, zip(*shapes, strict=True)))
    most = high or tuple(map(max, zip(*shapes, strict=True)))
    inside = (shape for shape in seen if _between(least, shape, most))
    return Bounds(least, opt or next(inside, most), most)
