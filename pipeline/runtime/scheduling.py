"""What the rest of the package asks of a scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from pipeline.core.location import Location
from pipeline.core.memory import Budget
from pipeline.core.progress import log
from pipeline.runtime.jobs import Job, Partial
from pipeline.runtime.segments import count_saved, warn_of_damage
from pipeline.store.checkpoints import Checkpoints


class Runtime(ABC):
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.threads = budget.threads  # folds at once in one process; a plan lowers it to fit the memory
        self.checkpoints = Checkpoints()
        self.is_fresh = False  # no earlier run has left checkpoints, so a store need not be asked for them
        self._saved: set[str] = set()
        self.check_lock: Callable[[], None] = lambda: None  # raises once another run owns the checkpoints

    def check_visible(self, inputs: tuple[Location, ...], writable: Mapping[str, Location]) -> None:  # noqa: B027
        """Raise unless the tasks can read the inputs and share the writable folders, named by their roles."""

    def run(self, job: Job[Partial], title: str, name: str | None) -> Partial:
        """Fold every segment and merge the partials. They are checkpointed under `name`, which no other pass has."""
        checkpoints = self._segments.within(name) if name and not job.scan.at_once else Checkpoints()
        if saved := 0 if self.is_fresh else count_saved(checkpoints):
            total = len(job.segments())
            log.info("%s: resuming with %d of %d segments done", title, saved, total)
        partial: Partial = self._execute(job, title, checkpoints, saved)
        if saved:
            warn_of_damage(checkpoints, title)
        return partial

    def run_once(self, job: Job[Partial], title: str, name: str) -> Partial:
        partial: Partial = self.once(name, lambda: self.run(job, title, name))
        return partial

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """The value that an earlier run saved under this name, or else a new one."""
        if (name in self._saved or not self.is_fresh) and (saved := self.checkpoints.load(name)):
            return saved.value
        value = compute()
        self.save(name, value)
        return value

    def save(self, name: str, value: Any) -> None:
        """Checkpoint a value, and remove the checkpoints of the segments that it was made from."""
        self.check_lock()
        self.checkpoints.save(name, value)
        self._saved.add(name)
        self._segments.clear()

    @property
    def _segments(self) -> Checkpoints:
        return self.checkpoints.within("segments")

    @abstractmethod
    def _execute(self, job: Job[Any], title: str, checkpoints: Checkpoints, saved: int) -> Any: ...
