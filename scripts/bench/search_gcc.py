"""A real compiler as a search space: GCC's on/off flags at -O2, with the bytes of code in place of a time."""

import hashlib
import re
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from routes import Knobs, parse
from routes.knobs import Knob

PROGRAMS = Path(__file__).with_name("programs")
_EXECUTABLE = 4  # SHF_EXECINSTR


@cache
def flag_space():
    listing = subprocess.run(["gcc", "-O2", "-Q", "--help=optimizers"], capture_output=True, text=True, check=True)
    flags = re.findall(r"^\s+(-f[\w-]+)\s+\[(enabled|disabled)\]", listing.stdout, re.MULTILINE)
    knobs = (Knob(name, ("on", "off"), "on" if state == "enabled" else "off") for name, state in flags)
    return parse("-.*=*", Knobs(knobs))


class Compiler:
    """Compiles one C file. Every result is appended to a log in `folder`, so no route is compiled twice."""

    def __init__(self, source, folder):
        version = subprocess.run(["gcc", "--version"], capture_output=True, check=True).stdout
        self.source, self.space = source, flag_space()
        self._log = folder / f"{source.stem}-{hashlib.sha256(version + source.read_bytes()).hexdigest()[:12]}.log"
        rows = map(str.split, self._log.read_text().splitlines() if self._log.exists() else [])
        self._known = {int(mask, 16): int(size) or None for mask, size in rows}

    def build(self, route):
        """The bytes of code, or None where GCC fails."""
        changes = route.changes
        mask = sum(1 << place for place, name in enumerate(self.space.choices) if name in changes)
        if mask not in self._known:
            code = self._compile([name if changes[name] == "on" else f"-fno-{name[2:]}" for name in sorted(changes)])
            self._known[mask] = len(code) or None
            with self._log.open("a") as log:
                log.write(f"{mask:x} {len(code)}\n")
        return self._known[mask]

    def measure(self, route):
        size = self.build(route)
        return size and size / self.build(self.space.baseline), 0.0

    def descend(self):
        """From the best route built so far, flip one flag at a time while any flip helps. Gives the route reached."""
        best, mask = min((size, mask) for mask, size in self._known.items() if size)
        route, untried = self.space.baseline, len(self.space.choices)
        for place, name in enumerate(self.space.choices):
            route = _flipped(route, name) if mask >> place & 1 else route
        while untried:
            for name in self.space.choices:
                other = _flipped(route, name)
                untried -= 1
                if (size := self.build(other)) and size < best:
                    route, best, untried = other, size, len(self.space.choices) - 1
                if not untried:
                    break
        return route

    def _compile(self, flags):
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "out.o")
            ran = subprocess.run(["gcc", "-O2", "-pipe", "-c", *flags, self.source, "-o", target], capture_output=True)
            return b"" if ran.returncode else _code(target.read_bytes())


def _flipped(route, name):
    return route.with_changes({name: "off" if route[name] == "on" else "on"})


def _code(elf):
    """The executable sections of a 64-bit little-endian ELF file."""
    (table,), (stride, count) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HH", elf, 0x3A)
    sections = (struct.unpack_from("<8xQ8xQQ", elf, table + stride * place) for place in range(count))
    return b"".join(elf[start : start + size] for flags, start, size in sections if flags & _EXECUTABLE)
