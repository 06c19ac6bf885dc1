"""What every command that writes has in common: a workspace, a runtime, and the order they start in."""

import atexit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pipeline
from pipeline.errors import InputError, ResourceError
from pipeline.location import Location
from pipeline.outputs import MemoryOutput, StoreOutput
from pipeline.progress import log
from pipeline.runtime import open_runtime
from pipeline.runtime.base import Runtime
from pipeline.settings import Settings
from pipeline.sources.base import Source
from pipeline.store.workspace import Workspace, open_workspace


@dataclass
class Session:
    workspace: Workspace
    runtime: Runtime
    source: Source  # readable, even if its format needed a copy in scratch first
    fingerprint: str | None
    given: Source  # as it was opened

    def start(self, route: str, scratch_bytes: int, output_bytes: int) -> MemoryOutput | StoreOutput:
        """The last checks before long work. `route` names how that work is cut up."""
        workspace = self.workspace
        if shortage := workspace.shortage(scratch_bytes, output_bytes):
            raise ResourceError(shortage)
        writable = {"scratch": workspace.scratch} if scratch_bytes or workspace.output else {}
        if workspace.output:
            writable["output"] = workspace.staged.parent
        self.runtime.check_visible(self.source.files, writable)
        workspace.settle(route)
        self.runtime.checkpoints = workspace.checkpoints
        return StoreOutput(workspace, self.runtime) if workspace.output else MemoryOutput()

    def check_input_unchanged(self) -> None:
        if self.given.fingerprint() != self.fingerprint:
            raise InputError(f"{self.source.name} changed while it was being read. Run again once it is complete.")


@contextmanager
def open_session(
    source: Source, settings: Settings, work: str, also_read: Sequence[Location] = (), repeatable: bool = True
) -> Iterator[Session]:
    """`work` must hold everything beside the source that decides the output."""
    with (
        open_workspace(settings, (*source.files, *also_read)) as workspace,
        open_runtime(settings) as runtime,
    ):
        fingerprint = source.fingerprint()
        workspace.begin(fingerprint if repeatable else None, work, pipeline.__version__)
        readable = source.stage(workspace.scratch / "input") if source.stage and not workspace.is_published else source
        for note in readable.notes:
            log.info("%s", note)
        yield Session(workspace, runtime, readable, fingerprint, source)


def scratch_until_exit(settings: Settings) -> Location:
    """For a lazy result, which may be computed at any later time."""
    folder = Workspace(settings.model_copy(update={"output": None})).scratch_root
    atexit.register(folder.remove)
    return folder
