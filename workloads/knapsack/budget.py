"""The knapsack in activation checkpointing's terms: real `memory` and `runtime` per activation, and `max_memory`."""

import json
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from numbers import Real
from pathlib import Path

from workloads.errors import WorkloadError
from workloads.files import read_text
from workloads.knapsack.instance import Instance

SUFFIX = ".json"
_KEYS = ("memory", "runtime", "max_memory")
_QUANTUM = Fraction(1, 10_000)  # PyTorch's, for memory given as a share of the total.
_MIN_QUANTA, _MAX_QUANTA = 1_000, 1_000_000
_VALUE_RANGE = 2**48  # Runtimes are scaled to integers that float64, and so the ILP solver, still adds exactly.
_MAX_AMOUNT = 1e300


class Budget:
    """Numbers count as the decimals that they print as, so 0.1 and 0.2 fit within 0.3."""

    def __init__(self, memory: Sequence[float], runtime: Sequence[float], max_memory: float) -> None:
        self.memory, self.runtime = _amounts("memory", memory), _amounts("runtime", runtime)
        self.max_memory = _amount("max_memory", max_memory)
        if len(memory) != len(runtime):
            raise WorkloadError(f"memory has {len(memory)} entries and runtime {len(runtime)}. They must match.")

    def value_of(self, items: Iterable[int]) -> Fraction:
        return sum((self.runtime[item] for item in items), Fraction())

    def weight_of(self, items: Iterable[int]) -> Fraction:
        return sum((self.memory[item] for item in items), Fraction())

    def instance(self) -> Instance:
        """In steps that are few enough for a row. Sizes are rounded up, so whatever fits here fits the budget."""
        quantum = _QUANTUM
        while self.max_memory > _MAX_QUANTA * quantum:
            quantum *= 10
        while 0 < self.max_memory < _MIN_QUANTA * quantum:
            quantum /= 10
        return self._in_steps_of(quantum)

    def unrounded(self) -> Instance:
        return self._in_steps_of(Fraction(1, math.lcm(*(memory.denominator for memory in self.memory))))

    def _in_steps_of(self, quantum: Fraction) -> Instance:
        total = sum(self.runtime, Fraction())
        scale = Fraction(math.lcm(*(runtime.denominator for runtime in self.runtime)))
        if total * scale > _VALUE_RANGE:
            scale = _VALUE_RANGE / total
        values = [math.ceil(runtime * scale) for runtime in self.runtime]
        weights = [math.ceil(memory / quantum) for memory in self.memory]
        return Instance(values, weights, math.floor(self.max_memory / quantum), weight_unit=quantum)


def read_budget(path: Path) -> Budget:
    text = read_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise WorkloadError(f"{path} is not valid JSON: {error}.") from None
    for key in _KEYS:
        if not isinstance(document, dict) or key not in document:
            raise WorkloadError(f"{path} has no {key!r}. It must be an object with the keys {', '.join(_KEYS)}.")
    try:
        return Budget(*(document[key] for key in _KEYS))
    except WorkloadError as error:
        raise WorkloadError(f"{path}: {error}") from None


def _amounts(name: str, numbers: Sequence[float]) -> list[Fraction]:
    if isinstance(numbers, str | dict) or not hasattr(numbers, "__len__"):
        raise WorkloadError(f"{name} must be a list of numbers.")
    return [_amount(f"{name}[{index}]", number) for index, number in enumerate(numbers)]


def _amount(name: str, number: object) -> Fraction:
    if isinstance(number, bool) or not isinstance(number, Real) or number < 0 or not number < _MAX_AMOUNT:
        raise WorkloadError(f"{name} is {number!r:.60}. It must be a finite number, 0 or more.")
    return Fraction(str(number))
