"""The flags that hold shapes, which both back ends and samples read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tuner.core.flag_kinds import Kind, Locate, Spell, as_list, as_text, read_parts


@dataclass(frozen=True)
class ProfileText:
    """One profile's shape flags, as given."""

    min: str | None = None
    opt: str | None = None
    max: str | None = None


class ShapeText(Kind):
    """Kept as trtexec's text, since only the model can say whether it is right. YAML may give a mapping."""

    metavar = "NAME:1x3,..."
    repeatable = True

    def read(self, value: Any, locate: Locate) -> str:
        if isinstance(value, Mapping):
            value = [f"'{name}':{'x'.join(map(as_text, as_list(dims))) or 'scalar'}" for name, dims in value.items()]
        return ",".join(as_text(item) for item in as_list(value))


class Profiles(Kind):
    """The shape flags of several profiles."""

    metavar = "N"
    repeatable = True
    keys = ("minShapes", "optShapes", "maxShapes")

    def read(self, value: Any, locate: Locate) -> tuple[ProfileText, ...]:
        kinds = dict.fromkeys(self.keys, ShapeText())
        return tuple(ProfileText(*read_parts(item, kinds, locate)) for item in as_list(value))

    def write(self, value: tuple[ProfileText, ...], spell: Spell) -> list[dict[str, str]]:
        rows = [zip(self.keys, (profile.min, profile.opt, profile.max), strict=True) for profile in value]
        return [{key: text for key, text in row if text is not None} for row in rows]
