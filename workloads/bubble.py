"""How much of a pipeline's time its devices spend idle. Sending data between stages is taken to be free."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from workloads.errors import WorkloadError


@dataclass(frozen=True)
class Pipeline:
    """Each device takes its stage time for a microbatch, spread over `chunks` equal visits (interleaving).

    A device runs its first chunk for every microbatch, then its second, and so on.
    """

    stage_times: Sequence[Fraction]
    chunks: int = 1

    def total_time(self, microbatches: int) -> Fraction:
        whole, slowest = sum(self.stage_times, Fraction()), max(self.stage_times)
        first_round = whole + (microbatches - 1) * slowest
        # A later round waits for the slowest device, or, with few microbatches, for the first one to come round.
        later_round = max(microbatches * slowest, whole)
        return (first_round + (self.chunks - 1) * later_round) / self.chunks

    def efficiency(self, microbatches: int) -> Fraction:
        return microbatches * self._mean_time() / self.total_time(microbatches)

    def efficiency_limit(self) -> Fraction:
        """What ever more microbatches approach: the slowest stage sets the pace."""
        return self._mean_time() / max(self.stage_times)

    def microbatches_for(self, target: Fraction) -> int:
        """The fewest that reach the target efficiency."""
        if self.efficiency(1) >= target:
            return 1
        if target >= self.efficiency_limit():
            fix = "Lower the target" + (", or balance the stages." if self.efficiency_limit() < 1 else ".")
            raise WorkloadError(
                f"No number of microbatches reaches {float(target):.1%}: this pipeline's efficiency stays below "
                f"{float(self.efficiency_limit()):.1%}. {fix}"
            )
        too_few, enough = 1, 2
        while self.efficiency(enough) < target:
            too_few, enough = enough, 2 * enough
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (middle, enough) if self.efficiency(middle) < target else (too_few, middle)
        return enough

    def _mean_time(self) -> Fraction:
        return sum(self.stage_times, Fraction()) / len(self.stage_times)
