"""From the shape flags and the samples' own shapes to whole profiles and the shape to time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tuner.core.errors import TunerError
from tuner.core.shapes import (
    Shapes,
    example_flag,
    format_dims,
    format_shape,
    format_shapes,
    is_batch,
    is_dynamic,
    list_names,
    parse_shapes,
)
from tuner.core.tensors import Bounds, Profile, Shape, TensorSpec
from tuner.data.options import DataOptions

_FLAGS = ("--minShapes", "--optShapes", "--maxShapes")


@dataclass(frozen=True)
class Resolved:
    """Whole profiles, and the shapes to time."""

    profiles: tuple[Profile, ...]
    timed: Shapes
    notes: tuple[str, ...]


def symbol_sizes(specs: Iterable[TensorSpec], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The size that these shapes give to each named dimension, where they agree."""
    sizes: dict[str, set[int]] = {}
    for spec in specs:
        if spec.name in shapes and not spec.is_shape:
            for dim, size in zip(spec.dims or (), shapes[spec.name], strict=False):
                if isinstance(dim, str):
                    sizes.setdefault(dim, set()).add(size)
    return {symbol: found.pop() for symbol, found in sizes.items() if len(found) == 1}


def shape_from_symbols(spec: TensorSpec, sizes: Mapping[str, int], batch: int | None = None) -> Shape | None:
    if spec.dims is None or spec.is_shape:
        return None
    shape = []
    for axis, dim in enumerate(spec.dims):
        size = dim if isinstance(dim, int) else sizes.get(dim or "", batch if is_batch(spec, axis) else None)
        if size is None:
            return None
        shape.append(size)
    return tuple(shape)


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

    def resolve(self, samples: Sequence[Shapes]) -> Resolved:
        notes: list[str] = []
        used = self._fill(self._profiles[self._used], self._timed, samples, notes, is_used=True)
        timed = corners(used)[0] | self._timed
        if problem := _outside(used, timed):
            raise TunerError(f"--shapes {problem}. Change it, or widen --minShapes and --maxShapes.")
        profiles = tuple(
            used if number == self._used else self._fill(given, timed, (), notes, is_used=False)
            for number, given in enumerate(self._profiles)
        )
        for number, shapes in enumerate(samples):
            if all(_outside(profile, shapes) for profile in profiles):
                raise TunerError(f"Sample {number} {_outside(used, shapes)}. Widen --minShapes and --maxShapes.")
        return Resolved(profiles if self._dynamic else (), timed, tuple(dict.fromkeys(notes)))

    def _fill(
        self, given: list[Shapes], timed: Shapes, samples: Sequence[Shapes], notes: list[str], *, is_used: bool
    ) -> Profile:
        profile: Profile = {}
        for name in (spec.name for spec in self._dynamic):
            low, opt, high = (shapes.get(name) for shapes in given)
            if samples:
                seen = [shapes[name] for shapes in (timed, *samples) if name in shapes]
                profile[name] = _around(name, low, opt, high, seen)
            elif (middle := _first(opt, high, low, timed.get(name))) is not None:
                # trtexec's rule, except that a missing bound also takes in --shapes.
                profile[name] = _around(name, low, middle, high, [timed[name]] if is_used and name in timed else [])
        self._fill_unnamed(profile, notes)
        profile = {spec.name: profile[spec.name] for spec in self._dynamic}
        if any(given) or any(bounds.min != bounds.max for bounds in profile.values()):
            opt_shapes, min_shapes, max_shapes = corners(profile)
            for flag, shapes, stated in zip(_FLAGS, (min_shapes, opt_shapes, max_shapes), given, strict=True):
                if filled := {name: shape for name, shape in shapes.items() if name not in stated}:
                    notes.append(f"{flag} is taken as {format_shapes(filled)}.")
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
            notes.append(f"The batch size of {list_names(guessed)} is taken as 1. Give --shapes to tune another.")

    def _unknown(self, specs: Sequence[TensorSpec], known: Shapes) -> TunerError:
        spec = specs[0]
        what = "is a shape input, whose values are" if spec.is_shape else f"is {format_dims(spec)}, so its shape is"
        return TunerError(
            f"The input {spec.name!r} {what} not known. "
            f"Give the sizes that you use, as in {example_flag('--shapes', self._dynamic, known)}"
        )


def _around(name: str, low: Shape | None, opt: Shape | None, high: Shape | None, seen: list[Shape]) -> Bounds:
    """Missing bounds take in every shape seen. A missing opt is the first of them that lies within the bounds."""
    shapes = seen + [shape for shape in (low, opt, high) if shape is not None]
    if len({len(shape) for shape in shapes}) > 1:
        raise TunerError(f"The samples and shape flags give {name!r} different ranks. An engine takes only one.")
    least = low or tuple(map(min, zip(*shapes, strict=True)))
    most = high or tuple(map(max, zip(*shapes, strict=True)))
    inside = (shape for shape in seen if _at_most(least, shape) and _at_most(shape, most))
    return Bounds(least, opt or next(inside, most), most)
