"""A guess at what a rewrite does to an operator's time, from its sizes alone. It tells a search where to start.

The operator reads its weights once, and then works row by row, as in the roofline model (Williams et al. 2009).
"""

from dataclasses import dataclass

CPU, GPU = 8, 64
"""About how many rows it takes for a float32 product to compute for as long as it reads its weights."""
NODE_TIME = 70_000
"""To run a node that has next to no work on a CPU, in multiplications of float32. That is about 1.5 µs."""
ELEMENT_TIME = 12
"""For each element of a `Mul` or an `Add`, likewise."""
GATHER_TIME = 200
"""For each element that a `Gather` copies by itself, likewise."""


@dataclass(frozen=True)
class Speed:
    """Times are in multiplications of float32."""

    ridge: int = CPU
    arithmetic: float = 1.0
    """The time of one multiplication."""
    passes: float = 0.0
    """The time to convert one element of the input or the result."""

    def times(self, weights: int, bits: float, multiplications: float, elements: float) -> tuple[float, float]:
        """The time that is the same for any number of rows, and the time that grows with them."""
        return self.ridge * weights * bits / 32, self.arithmetic * multiplications + self.passes * elements
