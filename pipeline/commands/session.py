"""What every command that writes has in common: a workspace, a runtime, and the order they start in."""

import atexit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pipeline
from pipeline.commands.cards import using_cards
from pipeline.core.location import Location
from pipeline.core.memory import Footprint, threads_or_refuse
from pipeline.core.progress import log
from pipeline.errors import InputError, ResourceError
from pipeline.runtime import host, open_runtime
from pipeline.runtime.datasets import MemoryOutput, Output, StoreOutput
from pipeline.runtime.scheduling import Runtime
from pipeline.settings import Settings
from pipeline.sources.source import Source
from pipeline.store.workspace import Workspace, open_workspace


@dataclass
class Session:
    workspace: Workspace
    runtime: Runtime
    source: Source  # readable, even if its format needed a copy in scratch first
    fingerprint: str | None
    given: Source  # as it was opened
    also_read: Sequence[Location] = ()

    def start(
        self, work: str, footprints: Sequence[Footprint], output_bytes: int, scratch_bytes: int = 0, route: str = ""
    ) -> Output:
        """The last checks before long work. `route` names how that work is cut up."""
        workspace = self.workspace
        self.runtime.threads = threads_or_refuse(footprints, self.runtime.budget, work)
        if shortage := workspace.shortage(scratch_bytes, output_bytes):
            raise ResourceError(shortage)
        writable = _writable(workspace, bool(scratch_bytes or self.given.stage))
        self.runtime.check_visible((*self.source.files, *self.also_read), writable)
        workspace.settle(route)
        self.runtime.checkpoints, self.runtime.check_lock = workspace.checkpoints, workspace.check_lock
        self.runtime.is_fresh = workspace.is_fresh
        return StoreOutput(workspace, self.runtime) if workspace.output else MemoryOutput(self.runtime)

    def check_input_unchanged(self) -> None:
        if self.given.fingerprint() != self.fingerprint:
            raise InputError(f"{self.source.name} changed while it was being read. Run again once it is complete.")


def _writable(workspace: Workspace, needs_scratch: bool) -> dict[str, Location]:
    """The folders that tasks write to, by the settings that place them."""
    folders = {"output": workspace.partial / workspace.key} if workspace.partial else {}
    if workspace.scratch_root != workspace.partial and (needs_scratch or workspace.output):
        folders["scratch"] = workspace.scratch
    return folders


@contextmanager
def open_session(
    source: Source, settings: Settings, work: str | None, also_read: Sequence[Location]
) -> Iterator[Session]:
    """`work` must hold everything beside the source that decides the output. Without it, nothing is resumed."""
    with (
        open_workspace(settings, (*source.origin, *source.files, *also_read)) as workspace,
        open_runtime(settings) as runtime,
        using_cards(runtime.budget, settings) as runtime.budget,
    ):
        fingerprint = source.fingerprint()
        workspace.begin(work and fingerprint, work, pipeline.__version__)
        readable = source
        if source.stage and not workspace.is_published:
            runtime.check_visible((), _writable(workspace, needs_scratch=True))
            readable = source.stage(workspace.scratch / "input")
        for note in readable.notes:
            log.info("%s", note)
        yield Session(workspace, runtime, readable, fingerprint, source, also_read)
        if job := host.get():
            job.published(workspace)


def readable(source: Source, settings: Settings) -> Source:
    """For a lazy result, which may be computed at any later time. A copy in scratch stays until the process ends."""
    if not source.stage:
        return source
    folder = Workspace(settings.model_copy(update={"output": None})).scratch_root
    atexit.register(folder.remove)
    return source.stage(folder)
