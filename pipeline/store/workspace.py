"""A run's temporary files, from the lock to the published result.

    OUTPUT.partial/lock                   held while a run lives
    OUTPUT.partial/publishing             names a result that is whole and on its way to OUTPUT
    OUTPUT.partial/KEY/effort             names the EFFORT that a rerun may continue
    OUTPUT.partial/KEY/EFFORT/result      the result under construction
    OUTPUT.partial/KEY/scratch/EFFORT     checkpoints and spools, unless the setting `scratch` moves them

KEY is a digest of the input's fingerprint and of the mathematics, so other work is never picked up.
EFFORT is drawn anew whenever the work starts from nothing. A task that outlives its run therefore writes
either what the rerun would write, or to a folder that nobody reads.
"""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.core import records
from pipeline.core.location import Location, storage_errors
from pipeline.core.memory import format_bytes
from pipeline.core.progress import log
from pipeline.errors import InputError, SettingsError, StorageError
from pipeline.settings import Settings
from pipeline.store import durability
from pipeline.store.checkpoints import Checkpoints
from pipeline.store.lock import LOCK, Lock
from pipeline.store.publish import check_apart, check_free, check_writable, is_result, publish, seal
from pipeline.store.spool import ScratchLostError

_PUBLISHING, _EFFORT = "publishing", "effort"


class Workspace:
    def __init__(self, settings: Settings) -> None:
        self.overwrite = settings.overwrite
        self.output = Location.of(settings.output, settings.storage_options) if settings.output else None
        if self.output and self.output.is_local:  # publishing must replace a link's target, not the link
            self.output = Location.of(os.path.realpath(self.output.path))
        self.partial = self.output and Location(f"{self.output.url}.partial", self.output.options)
        # A folder of its own, since the user's scratch may hold other things and other runs.
        owner = records.digest(str(self.output)) if self.output else uuid.uuid4().hex
        parent = Location.of(settings.scratch or tempfile.gettempdir(), settings.storage_options)
        self.scratch_root = self.partial if self.partial and not settings.scratch else parent / f"pca-{owner}"
        self.key, self.resumable = uuid.uuid4().hex, False
        self._effort = _new_effort()
        self._route: str | None = None
        self._published_key: str | None = None
        self._lock = Lock.of(self.partial, self.output) if self.partial and self.output else None
        self._background = ExitStack()

    @property
    def scratch(self) -> Location:
        return self.scratch_root / self.key / "scratch"

    @property
    def spools(self) -> Location:
        """Like `staged` and `checkpoints`, this is final only after `settle`."""
        return self.scratch / self._effort / "spools"

    @property
    def staged(self) -> Location:
        assert self.partial is not None
        return self.partial / self.key / self._effort / "result"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.scratch / self._effort / "checkpoints" if self.resumable else None)

    @property
    def is_published(self) -> bool:
        """Whether an interrupted run of this same work got as far as publishing, which is now complete."""
        return self._published_key == self.key

    @property
    def _roots(self) -> set[Location]:
        return {self.scratch_root, self.partial or self.scratch_root}

    def check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def begin(self, fingerprint: str | None, *work: object) -> None:
        """Name the work, and take up what an earlier run did of it."""
        if self.output is None or self.partial is None:
            return
        if fingerprint is not None:
            self.key, self.resumable = records.digest((fingerprint, *work)), True
        if self.is_published:
            return
        check_free(self.output, self.overwrite)
        (self.partial / _PUBLISHING).remove()
        if self.resumable:
            if not self._take_up(_read_note(self.partial / self.key / _EFFORT)):
                self._remove_own()
                self._effort, self._route = _new_effort(), None
            self._note_effort()

    def _take_up(self, note: dict[str, Any] | None) -> bool:
        if note is None or note["scratch"] != str(self.scratch_root):
            return False
        self._effort, self._route = note["effort"], note["route"]
        if note["boot"] == durability.boot() or not any(root.is_local for root in self._roots):
            return True
        if self.staged.is_local:
            durability.drop_torn_metadata(Path(self.staged.path))
        return self.scratch.is_local and self._snapshots().restore()

    def _snapshots(self) -> durability.Snapshots:
        assert self.checkpoints.folder is not None
        disks = [Path(root.path) for root in self._roots if root.is_local]
        return durability.Snapshots(Path(self.checkpoints.folder.path), disks)

    def _note_effort(self) -> None:
        assert self.partial is not None
        note = {
            "effort": self._effort,
            "route": self._route,
            "scratch": str(self.scratch_root),
            "boot": durability.boot(),
        }
        (self.partial / self.key / _EFFORT).write(json.dumps(note).encode())

    def settle(self, route: str) -> None:
        """Name the way the work is cut up. Another memory limit can change it, and the parts then do not fit.

        Only now, with every check passed, is other work removed. A mistyped command costs no checkpoints.
        """
        if self.partial is None:
            return
        if self._remove_all_but(self.key):
            log.info("Removed the checkpoints of other input or settings in %s", self.partial)
        if not self.resumable:
            return
        route = records.digest(route)
        if self._route not in (None, route):
            log.info("The plan has changed, so the work starts again")
            abandoned = (self.staged.parent, self.spools.parent)
            self._effort, self._route = _new_effort(), route
            self._note_effort()
            for folder in abandoned:
                folder.remove()
        elif self._route is None:
            self._route = route
            self._note_effort()
        elif self.checkpoints.names():
            log.info("Resuming from the checkpoints in %s", self.scratch_root)
        if self.scratch.is_local:
            self._background.enter_context(self._snapshots().taking())

    def shortage(self, scratch_bytes: int, output_bytes: int) -> str | None:
        """Why the disks cannot hold this, if they cannot."""
        needs: dict[int, tuple[Path, int]] = {}
        for place, size in ((self.scratch_root, scratch_bytes), (self.partial, output_bytes)):
            if place is not None and place.is_local:
                folder = next(each for each in Path(place.path, "_").parents if each.exists())
                device = folder.stat().st_dev
                needs[device] = (folder, size + needs.get(device, (folder, 0))[1])
        for folder, size in needs.values():
            free = shutil.disk_usage(folder).free
            if size > free and size > free + self._bytes_kept():
                return (
                    f"This needs {format_bytes(size)} of disk for scratch and output, but {folder} has "
                    f"{format_bytes(free)} free. Free some, or move scratch or output."
                )
        return None

    def _bytes_kept(self) -> int:
        return sum(root.fs.du(root.path) for root in self._roots if root.is_local and root.exists())

    def publish(self) -> Location:
        assert self.partial is not None and self.output is not None
        self._background.close()
        self.check_lock()
        check_free(self.output, self.overwrite)  # it may have appeared during the run
        seal(self.staged)
        names = [*self.output.children(), *self.staged.children()]
        note = self.partial / _PUBLISHING
        note.write(json.dumps({"key": self.key, "effort": self._effort, "names": names}).encode())
        if note.is_local:
            durability.flush_all([Path(note.path), Path(self.partial.path)])
        publish(self.staged, self.output, names, self.check_lock)
        return self.output

    def _finish_publishing(self) -> None:
        assert self.partial is not None and self.output is not None
        if note := _read_note(self.partial / _PUBLISHING):
            log.info("Resuming the publishing of %s", self.output)
            publish(self.partial / note["key"] / note["effort"] / "result", self.output, note["names"], self.check_lock)
            self._remove_all_but(None)
            if is_result(self.output):
                self._published_key = note["key"]

    def _remove_torn_notes(self) -> None:
        """The drafts of a run that was killed as it wrote. All others lie in its KEY, and go with that."""
        assert self.partial is not None
        for name in self.partial.children():
            if name.startswith(f"{_PUBLISHING}."):
                (self.partial / name).remove()

    def _remove_all_but(self, key: str | None) -> bool:
        others = [root / name for root in self._roots for name in root.children() if _is_key(name) and name != key]
        held_work = any((folder / _EFFORT).exists() for folder in others) if key else False
        for folder in others:
            _remove_work(folder)
        return held_work

    def _remove_own(self) -> None:
        for root in self._roots:
            _remove_work(root / self.key)

    def _tidy(self, error: BaseException | None) -> None:
        """After bad data or settings, the rerun is other work. After anything else it can go on from here."""
        assert self.partial is not None
        self._background.close()
        self.check_lock()
        if error is None:
            self._remove_all_but(None)
            (self.partial / _PUBLISHING).remove()
        elif (self.partial / _PUBLISHING).exists():
            return
        elif isinstance(error, InputError | SettingsError | ScratchLostError) or not self._has_progress():
            self._remove_own()
        if self.scratch_root != self.partial and not self.scratch_root.children():
            self.scratch_root.remove()

    def _has_progress(self) -> bool:
        return self.resumable and bool(self.checkpoints.names() or (self.scratch / "input").children())


def _new_effort() -> str:
    return uuid.uuid4().hex[:12]


def _is_key(name: str) -> bool:
    return len(name) in (16, 32) and not name.strip("0123456789abcdef")


def _read_note(file: Location) -> dict[str, Any] | None:
    try:
        note: dict[str, Any] = json.loads(file.read())
    except (FileNotFoundError, ValueError):  # the latter: torn by a power cut
        return None
    return note


def _remove_work(folder: Location) -> None:
    (folder / _EFFORT).remove()  # first, so that what a kill leaves of the rest is never taken up
    folder.remove()


def _check_places(workspace: Workspace, inputs: Sequence[Location]) -> None:
    output, partial = workspace.output, workspace.partial
    for place, role in ((output, "output"), (partial, "output"), (workspace.scratch_root, "scratch folder")):
        if place is not None:
            check_writable(place, role)
            check_apart(place, role, inputs)
    if output is None or partial is None:
        return
    if not output.is_local and "/" not in output.url.partition("://")[2]:
        raise SettingsError(f"The output {output} is a whole bucket. Add a name, as in {output}/result.zarr.")
    if output.holds(workspace.scratch_root):
        raise SettingsError(f"scratch lies inside the output {output}. Choose a folder outside it.")
    if partial != workspace.scratch_root and partial.holds(workspace.scratch_root):
        raise SettingsError(f"scratch lies inside {partial}, which holds work in progress. Choose another folder.")
    with storage_errors(output):
        names = partial.children() if partial.exists() else []
        for name in names:
            if not name.startswith((LOCK, _PUBLISHING, ".")) and not _is_key(name):
                raise SettingsError(f"{partial} is needed for work in progress but holds {name!r}. Move it away.")
        if _PUBLISHING not in names:
            check_free(output, workspace.overwrite)


@contextmanager
def _locked(workspace: Workspace) -> Iterator[None]:
    assert workspace._lock is not None
    with ExitStack() as held:
        with storage_errors(workspace.output):
            held.enter_context(workspace._lock)
            workspace._remove_torn_notes()
            workspace._finish_publishing()
        yield


def finish_publishing(settings: Settings) -> None:
    """Complete what a killed run was publishing. For a command whose output is also its input."""
    workspace = Workspace(settings)
    with storage_errors():
        if workspace.partial and not workspace.partial.is_web and (workspace.partial / _PUBLISHING).exists():
            with _locked(workspace):
                (workspace.partial / _PUBLISHING).remove()


@contextmanager
def open_workspace(settings: Settings, inputs: Sequence[Location]) -> Iterator[Workspace]:
    workspace = Workspace(settings)
    with storage_errors():
        _check_places(workspace, inputs)
        if workspace.output is None:
            try:
                yield workspace
            finally:
                with suppress(StorageError), storage_errors():
                    workspace.scratch_root.remove()
            return
        with _locked(workspace):
            failure = None
            try:
                yield workspace
            except BaseException as error:
                failure = error
                raise
            finally:
                # Neither a published result nor the first error is spoilt by litter, which the next run removes.
                with suppress(StorageError), storage_errors():
                    workspace._tidy(failure)
