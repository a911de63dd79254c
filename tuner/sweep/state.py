"""What the steps of a sweep share."""

from dataclasses import dataclass

from routes.space import Space
from tuner.core.progress import Progress
from tuner.measure.service import Measurer
from tuner.settings import Settings
from tuner.store.history import History
from tuner.sweep.budget import Budget
from tuner.sweep.trials import Trials


@dataclass(frozen=True)
class Sweep:
    """One invocation's view of a sweep, once its subject is prepared and its cache is open."""

    settings: Settings
    """This invocation's. The history has only those that are stored."""
    space: Space
    history: History
    trials: Trials
    budget: Budget
    measurer: Measurer[Settings]
    progress: Progress

    @property
    def times_several_shapes(self) -> bool:
        return len(self.measurer.mix) > 1
