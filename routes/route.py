"""A route: values for knobs, stored as its differences from a baseline that many routes share."""

from collections import Counter
from collections.abc import Iterator, Mapping

from routes.errors import RouteError, quoted


class _HashShifts(dict[tuple[str, str], int]):
    """What a setting adds to the baseline's hash. Tuples' hashes are nearly linear, so their sums would collide."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values

    def __missing__(self, setting: tuple[str, str]) -> int:
        name, value = setting
        replaced = hash(f"{name}={self._values[name]}") if name in self._values else 0
        self[setting] = hash(f"{name}={value}") - replaced
        return self[setting]


class _Baseline:
    """What routes share: the baseline's values, and one copy of each setting read so far."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = dict(values)
        self.tokens = frozenset(f"{name}={value}" for name, value in self.values.items())
        self.hash_sum = sum(map(hash, self.tokens))
        self.hash_shifts = _HashShifts(self.values)
        self.settings: dict[str, tuple[str, str]] = {}

    def setting(self, token: str) -> tuple[str, str]:
        name, _, value = token.partition("=")
        if len(name) < 2 or name[0] != "-" or not value:
            raise RouteError(f"{quoted(token)} in a route must look like -name=value.")
        self.settings[token] = name, value
        return name, value


class Route(Mapping[str, str]):
    """Knob name (with its dash) to value. Immutable; `str(route)` is the route string."""

    __slots__ = ("_baseline", "_changes", "_hash")

    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self._baseline = _Baseline(values or {})
        self._changes: dict[str, str] = {}
        self._hash: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Route":
        """Read a route string, without checking its knobs. The result is its own baseline."""
        return cls(cls().derive(text))

    @property
    def changes(self) -> dict[str, str]:
        """What differs from the baseline."""
        return dict(self._changes)

    def with_changes(self, changes: Mapping[str, str]) -> "Route":
        """This route with other values for some knobs, and the same baseline."""
        if isinstance(changes, Route) and changes._baseline is self._baseline:
            return changes
        usual = self._baseline.values
        merged = {**self._changes, **changes}
        return self._sibling({name: str(value) for name, value in merged.items() if usual.get(name) != str(value)})

    def derive(self, text: str) -> "Route":
        """Read a route string. Knobs that it omits keep this route's values."""
        if not isinstance(text, str):
            raise RouteError(f"A route string must be text, not {type(text).__name__}.")
        baseline = self._baseline
        usual, known = frozenset() if self._changes else baseline.tokens, baseline.settings.get
        settings = [known(token) or baseline.setting(token) for token in text.split() if token not in usual]
        changes = dict(settings)
        if len(changes) < len(settings):
            [(twice, _)] = Counter(name for name, _ in settings).most_common(1)
            raise RouteError(f"The route names {quoted(twice)} twice. Keep one.")
        return self.with_changes(changes) if self._changes else self._sibling(changes)

    def _sibling(self, changes: dict[str, str]) -> "Route":
        route = Route.__new__(Route)
        route._baseline, route._changes, route._hash = self._baseline, changes, None
        return route

    def _values(self) -> dict[str, str]:
        return self._baseline.values | self._changes

    def __getitem__(self, name: str) -> str:
        return self._changes[name] if name in self._changes else self._baseline.values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values())

    def __len__(self) -> int:
        return len(self._values())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Route) and other._baseline is self._baseline:
            return self._changes == other._changes
        return isinstance(other, Mapping) and self._values() == dict(other)

    def __hash__(self) -> int:
        # Equal routes may have different baselines, so this is a sum over every knob: the baseline's, corrected.
        if self._hash is None:
            shifts = map(self._baseline.hash_shifts.__getitem__, self._changes.items())
            self._hash = hash(self._baseline.hash_sum + sum(shifts))
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        # Hashes of strings differ between processes, so none may travel.
        if self._changes:
            return Route.with_changes, (Route(self._baseline.values), self._changes)
        return Route, (self._baseline.values,)

    def __str__(self) -> str:
        return " ".join([f"{name}={value}" for name, value in self._values().items()])

    def __repr__(self) -> str:
        return f"Route.parse({str(self)!r})"
