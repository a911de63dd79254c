"""From the shape flags and the samples' own shapes to whole profiles and the shape to time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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


def corners(profile: Profile) -> list[Shapes]:
    """The opt, min and max shapes."""
    return [{name: getattr(bounds, end) for name, bounds in profile.items()} for end in ("opt", "min", "max")]


def _at_most(low: Shape, high: Shape) -> bool:
    return len(low) == len(high) and all(a <= b for a, b in zip(low, high, strict=True))


def _first(*shapes: Shape | None) -> Shape | None:
    return next((shape for shape in shapes if shape is not None), None)


def _outside(profile: Profile, shapes: Shapes) -> str | None:
    for name, bounds in profile.items():
        if not (_at_most(bounds.min, shapes[name]) and _at_most(shapes[name], bounds.max)):
            span = f"{format_shape(bounds.min)} to {format_shape(bounds.max)}"
            return f"gives {name!r} the shape {format_shape(shapes[name])}, outside its profile of {span}"
    return None


def _within(low: Shapes, high: Shapes, shapes: Shapes) -> bool:
    """Any input may be missing from the bounds or the shapes."""
    return all(_at_most(low.get(name, own), own) and _at_most(own, high.get(name, own)) for name, own in shapes.items())


class ShapeFlags:
    """What the flags say of the dynamic inputs. An input that a flag omits follows those that share its symbols."""

    def __init__(self, settings: DataOptions, inputs: Sequence[TensorSpec]) -> None:
        self._inputs = inputs
        self._dynamic = [spec for spec in inputs if is_dynamic(spec)]
        self._timed = self._read(settings.shapes, "--shapes")
        self._profiles = [
            [self._read(text, flag) for text, flag in zip((given.min, given.opt, given.max), _FLAGS, strict=True)]
            for given in settings.all_profiles
        ]
        self._used = settings.use_profile
        if self._used >= len(self._profiles):
            raise TunerError(f"--useProfile={self._used} names no profile. The last is {len(self._profiles) - 1}.")
        for profile in self._profiles:
            self._check_order(profile)

    def _read(self, text: str | None, flag: str) -> Shapes:
        shapes = parse_shapes(text, flag, self._inputs)
        sizes = symbol_sizes(self._dynamic, shapes)
        implied = {spec.name: shape_from_symbols(spec, sizes) for spec in self._dynamic}
        return {name: shape for name, shape in implied.items() if shape is not None} | shapes

    def _check_order(self, profile: list[Shapes]) -> None:
        for low, high in ((0, 1), (1, 2), (0, 2)):
            for name, shape in profile[low].items():
                if name in profile[high] and not _at_most(shape, profile[high][name]):
                    raise TunerError(
                        f"{_FLAGS[low]} {format_shapes({name: shape})} does not fit within {_FLAGS[high]} "
                        f"{format_shapes({name: profile[high][name]})}. Keep min ≤ opt ≤ max on every axis."
                    )

    def for_raw_file(self, spec: TensorSpec, beside: Mapping[str, Shape]) -> Shape:
        """The shape of a file that does not know its own, given the shapes of those in its sample that do."""
        low, opt, high = self._profiles[self._used]
        flagged = low | high | opt | self._timed
        shape = _first(
            shape_from_symbols(spec, symbol_sizes(self._inputs, beside)),
            None if spec.is_shape else flagged.get(spec.name),
            (len(flagged[spec.name]),) if spec.is_shape and spec.name in flagged else None,
            shape_from_symbols(spec, symbol_sizes(self._inputs, {**flagged, **beside}), batch=1),
        )
        if shape is None:
            raise self._unknown([spec], flagged)
        return shape

    def check_stated_bounds(self, number: int, shapes: Shapes) -> None:
        """Refuse a sample that is outside every profile before its tensors are read."""
        shapes = {spec.name: shapes[spec.name] for spec in self._dynamic if not spec.is_shape}
        if not any(_within(low, high, shapes) for low, _, high in self._profiles):
            low, _, high = self._profiles[self._used]
            name = next(name for name, shape in shapes.items() if not _within(low, high, {name: shape}))
            flag, stated = (_FLAGS[2], high) if _within(low, {}, {name: shapes[name]}) else (_FLAGS[0], low)
            raise TunerError(
                f"Sample {number} gives {name!r} the shape {format_shape(shapes[name])}, outside {flag} "
                f"{format_shapes({name: stated[name]})}. Widen that flag."
            )

    def resolve(self, samples: Sequence[Shapes]) -> Resolved:
        notes: list[str] = []
        given = self._profiles[self._used]
        dimensions = Dimensions(self._dynamic, samples)
        mix = self._mix(samples)
        timed = given[1] | self._timed
        if samples:
            typical = samples[(mix or traffic_mix(dict(enumerate(samples))))[0][0]]
            timed = typical if mix else dimensions.complete(timed, _clamped(typical, given[0], given[2]))
        used = self._fill(given, timed if samples else self._timed, samples, dimensions, notes, is_used=True)
        timed = timed if samples else corners(used)[0] | self._timed
        if problem := _outside(used, timed):
            raise TunerError(f"--shapes {problem}. Change it, or widen --minShapes and --maxShapes.")
        profiles = tuple(
            used if number == self._used else self._fill(stated, timed, (), dimensions, notes, is_used=False)
            for number, stated in enumerate(self._profiles)
        )
        for number, shapes in enumerate(samples):
            if all(_outside(profile, shapes) for profile in profiles):
                raise TunerError(f"Sample {number} {_outside(used, shapes)}. Widen --minShapes and --maxShapes.")
        return Resolved(profiles if self._dynamic else (), timed, mix, tuple(dict.fromkeys(notes)))

    def _mix(self, samples: Sequence[Shapes]) -> tuple[tuple[int, float], ...]:
        """Of the samples within the profile in use, or the most typical of those with the shapes that a flag names."""
        low, opt, high = self._profiles[self._used]
        named = self._timed or opt
        fitting = {at: shapes for at, shapes in enumerate(samples) if _within(low | named, high | named, shapes)}
        mix = traffic_mix(fitting) if fitting else ()
        return ((mix[0][0], 1.0),) if named and mix else mix

    def _fill(
        self,
        given: list[Shapes],
        timed: Shapes,
        samples: Sequence[Shapes],
        dimensions: Dimensions,
        notes: list[str],
        *,
        is_used: bool,
    ) -> Profile:
        profile: Profile = {}
        for name in (spec.name for spec in self._dynamic):
            low, opt, high = (shapes.get(name) for shapes in given)
            if samples:
                seen = [shapes[name] for shapes in (timed, *samples)]
                profile[name] = _around(name, low, opt, high, seen)
            elif (middle := _first(opt, high, low, timed.get(name))) is not None:
                # trtexec's rule, except that a missing bound also takes in --shapes.
                profile[name] = _around(name, low, middle, high, [timed[name]] if is_used and name in timed else [])
        self._fill_unnamed(profile, notes)
        profile = _as_calls({spec.name: profile[spec.name] for spec in self._dynamic}, given, dimensions)
        if any(given) or any(bounds.min != bounds.max for bounds in profile.values()):
            opt_shapes, min_shapes, max_shapes = corners(profile)
            for flag, shapes, stated in zip(_FLAGS, (min_shapes, opt_shapes, max_shapes), given, strict=True):
                if filled := {name: shape for name, shape in shapes.items() if name not in stated}:
                    notes.append(f"{flag} is taken as {brief_shapes(filled, stated)}.")
        return profile

    def _fill_unnamed(self, profile: Profile, notes: list[str]) -> None:
        opt, low, high = (symbol_sizes(self._dynamic, shapes) for shapes in corners(profile))
        unnamed = [spec for spec in self._dynamic if spec.name not in profile]
        for spec in unnamed:
            ends = [shape for sizes in (low, opt, high) if (shape := shape_from_symbols(spec, sizes, batch=1))]
            if len(ends) == len(_FLAGS):
                profile[spec.name] = Bounds(*ends)
        if unknown := [spec for spec in unnamed if spec.name not in profile]:
            raise self._unknown(unknown, corners(profile)[0])
        if guessed := [spec.name for spec in unnamed if shape_from_symbols(spec, opt) is None]:
            notes.append(f"The batch size of {brief_names(guessed)} is taken as 1. Give --shapes to tune another.")

    def _unknown(self, specs: Sequence[TensorSpec], known: Shapes) -> TunerError:
        spec = specs[0]
        what = "is a shape input, whose values are" if spec.is_shape else f"is {format_dims(spec)}, so its shape is"
        return TunerError(
            f"The input {spec.name!r} {what} not known. "
            f"Give the sizes that you use, as in {example_flag('--shapes', self._dynamic, known)}"
        )


def _clamped(shapes: Shapes, low: Shapes, high: Shapes) -> Shapes:
    return {
        name: tuple(
            map(min, map(max, own, low.get(name, own)), high.get(name, tuple(map(max, own, low.get(name, own)))))
        )
        for name, own in shapes.items()
    }


def _as_calls(profile: Profile, given: list[Shapes], dimensions: Dimensions) -> Profile:
    """Each input's own extremes may not go together: a mask is as long as the longest past and prompt combined.

    Bounds only widen, so whatever the profile took in, it still does.
    """
    opt, least, most = corners(profile)
    lower, higher = dimensions.complete(given[0], least), dimensions.complete(given[2], most)
    least = {name: tuple(map(min, shape, lower[name])) for name, shape in least.items()}
    most = {name: tuple(map(max, shape, higher[name])) for name, shape in most.items()}
    opt = _clamped(dimensions.complete(given[1], opt), least, most)
    return {name: Bounds(least[name], opt[name], most[name]) for name in profile}


def _around(name: str, low: Shape | None, opt: Shape | None, high: Shape | None, seen: list[Shape]) -> Bounds:
    """Missing bounds take in every shape seen. A missing opt is the first of them that lies within the bounds."""
    shapes = seen + [shape for shape in (low, opt, high) if shape is not None]
    if len({len(shape) for shape in shapes}) > 1:
        raise TunerError(f"The samples and shape flags give {name!r} different ranks. An engine takes only one.")
    least = low or tuple(map(min, zip(*shapes, strict=True)))
    most = high or tuple(map(max, zip(*shapes, strict=True)))
    inside = (shape for shape in seen if _at_most(least, shape) and _at_most(shape, most))
    return Bounds(least, opt or next(inside, most), most)
