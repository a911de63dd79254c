"""A guess at what a rewrite does to an operator's time, from its sizes alone. It tells a search where to start.

The operator reads its weights once, and then works row by row, as in the roofline model (Williams et al. 2009).
"""

from dataclasses import dataclass

CPU, GPU = 8, 64
"""About how many rows it takes for a float32 product to compute for as long as it reads its weights."""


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
