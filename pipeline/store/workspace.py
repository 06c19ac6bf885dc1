"""A run's temporary files, from taking the lock to publishing the result.

    OUTPUT.partial/lock                   held while a run lives
    OUTPUT.partial/.job-NAME              shows a submitted job's workers that they share the client's OUTPUT
    OUTPUT.partial/publishing             names a result that is whole and on its way to OUTPUT
    OUTPUT.partial/KEY/effort             names the EFFORT that a rerun may continue
    OUTPUT.partial/KEY/EFFORT/result      the result under construction
    OUTPUT.partial/KEY/scratch/EFFORT     checkpoints and spools, unless the setting `scratch` moves them

KEY is a digest of the input's fingerprint and of the mathematical settings, so other work is never picked up.
EFFORT is a random name, drawn whenever the work starts from nothing. A task that outlives its run therefore writes
either what the rerun would write, or to a folder that nobody reads.
"""

import json
import os
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.core import records
from pipeline.core.location import Location, at_once, storage_errors
from pipeline.core.memory import format_bytes
from pipeline.core.progress import log
from pipeline.errors import InputError, PipelineWarning, SettingsError, StorageError
from pipeline.settings import Settings
from pipeline.store import durability
from pipeline.store.checkpoints import Checkpoints
from pipeline.store.lock import LOCK, Lock
from pipeline.store.publish import check_free, check_place, eigenval_of, is_result, publish, seal
from pipeline.store.spool import ScratchLostError

_PUBLISHING, _EFFORT, _MARKER = "publishing", "effort", ".job-"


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
        self.is_fresh = False  # known to have no checkpoints when it was settled
        self._home = self.partial or self.scratch_root
        self._roots = {self._home, self.scratch_root}
        self._publishing = self._home / _PUBLISHING
        self._effort = _new_effort()
        self._route: str | None = None
        self._published_key: str | None = None
        self._found: list[str] = []  # what earlier runs had left when the lock was taken
        self._lock = Lock.of(self._home, self.output) if self.output else None
        self._background = ExitStack()

    @property
    def scratch(self) -> Location:
        return self.scratch_root / self.key / "scratch"

    @property
    def spools(self) -> Location:
        """Like `staged` and `checkpoints`, this can move until `settle` has been called."""
        return self.scratch / self._effort / "spools"

    @property
    def staged(self) -> Location:
        return self._home / self.key / self._effort / "result"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.scratch / self._effort / "checkpoints" if self.resumable else None)

    @property
    def is_published(self) -> bool:
        """Whether an interrupted run of this same work got as far as publishing, which is now complete."""
        return self._published_key == self.key

    def check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def leave_marker(self, name: str) -> Location:
        marker = self._home / f"{_MARKER}{name}"
        with storage_errors(self.output):
            marker.write(b"")
        return marker

    @staticmethod
    def drop_marker(marker: Location) -> None:
        """With its folder, if that is then empty. A marker that stays goes with the next result."""
        with suppress(StorageError), storage_errors():
            marker.remove()
            if marker.is_local:
                Path(marker.parent.path).rmdir()

    def stamp(self) -> str | None:
        """Differs between two results at the output, and is None if there is none."""
        assert self.output is not None
        if not is_result(self.output):
            return None
        root = self.output / "zarr.json"
        return records.digest(root.read().decode() if root.exists() else self.output.fs.du(self.output.path))

    def begin(self, fingerprint: str | None, *work: object) -> None:
        """Name the work, and take up what an earlier run did of it."""
        if self.output is None:
            return
        if fingerprint is not None:
            self.key, self.resumable = records.digest((fingerprint, *work)), True
        if self.is_published:
            return
        check_free(self.output, self.overwrite)
        if _PUBLISHING in self._found:
            self._publishing.remove_file()
        if self.resumable:
            is_new = self.key not in self._found and self.scratch_root == self._home
            if not is_new and not self._take_up(_read_note(self._home / self.key / _EFFORT, "the work starts again")):
                self._remove_own()
                self._effort, self._route = _new_effort(), None
            self._note_effort()

    def _take_up(self, note: dict[str, Any] | None) -> bool:
        if note is None or note["scratch"] != str(self.scratch_root):
            return False
        self._effort, self._route = note["effort"], note["route"]
        if note["boot"] == durability.boot() or not any(root.is_local for root in self._roots):
            return True
        return self.scratch.is_local and self._snapshots().restore()

    def _snapshots(self) -> durability.Snapshots:
        assert self.checkpoints.folder is not None
        folders = [Path(root.path, self.key) for root in self._roots if root.is_local]
        return durability.Snapshots(Path(self.checkpoints.folder.path), folders)

    def _note_effort(self) -> None:
        note = {"effort": self._effort, "route": self._route, "scratch": str(self.scratch_root)}
        (self._home / self.key / _EFFORT).write(json.dumps(note | {"boot": durability.boot()}).encode())

    def was_begun(self, route: str | None = None) -> bool:
        """Whether an earlier run began this work, by any route or by this one."""
        return self._route is not None and (route is None or self._route == records.digest(route))

    def settle(self, route: str) -> None:
        """Record how the work is cut up. Another memory limit can change that, and old checkpoints then do not fit.

        Other work is removed only here, after every check has passed, so that a mistyped command costs no checkpoints.
        """
        if self.output and self._remove_all_but(self.key):
            log.info("Removed the checkpoints of other input or settings in %s", self.partial)
        if not self.resumable:
            return
        earlier, self._route = self._route, records.digest(route)
        self.is_fresh, abandoned = earlier != self._route, []
        if earlier not in (None, self._route):
            log.info("The plan has changed, so the work starts again")
            abandoned = [self.staged.parent, self.spools.parent]
            self._effort = _new_effort()
        elif earlier and self.checkpoints.names():
            log.info("Resuming from the checkpoints in %s", self.scratch_root)
        self._note_effort()
        for folder in abandoned:
            folder.remove()
        if self.scratch.is_local:
            self._background.enter_context(durability.repeating(durability.SNAPSHOT_SECONDS, self._snapshots().take))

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
            already_written = (root.fs.du(root.path) for root in self._roots if root.is_local and root.exists())
            if size > free and size > free + sum(already_written):
                return (
                    f"This needs {format_bytes(size)} of disk for scratch and output, but {folder} has "
                    f"{format_bytes(free)} free. Free some, or move scratch or output."
                )
        return None

    def check_eigenval_free(self) -> None:
        assert self.output is not None
        check_free(eigenval_of(self.output), self.overwrite)

    def publish(self) -> Location:
        assert self.output is not None
        self._background.close()
        *_, has_eigenval, old, new = at_once(
            self.output,
            self.check_lock,
            partial(check_free, self.output, self.overwrite),  # it may have appeared during the run
            eigenval_of(self.staged).is_file,
            self.output.children,
            self.staged.children,
        )
        seal(self.staged)
        if has_eigenval:
            self.check_eigenval_free()
            seal(eigenval_of(self.staged))
        names = [*old, *new]
        self._publishing.write(json.dumps({"key": self.key, "effort": self._effort, "names": names}).encode())
        if self._home.is_local:
            durability.flush_all([Path(self._publishing.path), Path(self._home.path)])
        publish(self.staged, self.output, names, self.check_lock)
        return self.output

    def _take_lock(self, held: ExitStack) -> None:
        """Lock the output until `held` closes, and finish any publishing that a kill cut short."""
        if self._lock is None or self.output is None:
            return
        with storage_errors(self.output):
            held.enter_context(self._lock)
            self._found = self._home.children()
            for name in self._found:
                if name.startswith(f"{_PUBLISHING}."):  # a draft of the note; other drafts are removed with their KEY
                    (self._home / name).remove()
            if _PUBLISHING in self._found and (note := _read_note(self._publishing, "the result is written again")):
                log.info("Resuming the publishing of %s", self.output)
                staged = self._home / note["key"] / note["effort"] / "result"
                publish(staged, self.output, note["names"], self.check_lock)
                self._remove_all_but(None)
                if is_result(self.output):
                    self._published_key = note["key"]

    def check_places(self, inputs: Sequence[Location], will_lock: bool = False) -> None:
        output, home = self.output, self._home
        for place, role in ((output, "output"), (self.partial, "output"), (self.scratch_root, "scratch folder")):
            if place is not None:
                check_place(place, role, inputs)
        if output is None:
            return
        if not output.is_local and "/" not in output.url.partition("://")[2]:
            raise SettingsError(f"The output {output} is a whole bucket. Add a name, as in {output}/result.zarr.")
        if output.holds(self.scratch_root):
            raise SettingsError(f"scratch lies inside the output {output}. Choose a folder outside it.")
        if home != self.scratch_root and home.holds(self.scratch_root):
            raise SettingsError(f"scratch lies inside {home}, which holds work in progress. Choose another folder.")
        with storage_errors(output):
            names = home.children() if home.exists() else []
            for name in names:
                if not name.startswith((LOCK, _PUBLISHING, ".")) and not _is_key(name):
                    raise SettingsError(f"{home} is needed for work in progress but holds {name!r}. Move it away.")
            # A lock alone may be a killed run's last file. Taking it removes that, and `begin` checks again.
            if _PUBLISHING not in names and not (will_lock and names == [LOCK]):
                check_free(output, self.overwrite)

    def _remove_all_but(self, key: str | None) -> bool:
        """Returns whether any of it could have been resumed."""
        others = [root / name for root in self._roots for name in root.children() if _is_key(name) and name != key]
        resumable = key is not None and any((folder / _EFFORT).exists() for folder in others)
        _remove_work(others)
        return resumable

    def _keys_in(self, root: Location, at_home: list[str]) -> list[str]:
        return [name for name in (at_home if root == self._home else root.children()) if _is_key(name)]

    def _remove_own(self) -> None:
        _remove_work([root / self.key for root in self._roots])

    def _tidy(self, _: object, error: BaseException | None, traceback: object) -> None:
        """Remove what a rerun cannot use. After bad data or settings that is all, since they have to change."""
        # A failure here must not hide the result or the first error. The next run removes what is left.
        with suppress(StorageError), storage_errors():
            self._background.close()
            self.check_lock()  # without it, the files may be another run's
            if self.output is None:
                self.scratch_root.remove()
                return
            if error is None:
                names = self._home.children()
                _remove_work([root / name for root in self._roots for name in self._keys_in(root, names)])
                notes = [self._home / name for name in names if name == _PUBLISHING or name.startswith(_MARKER)]
                at_once(self._home, *(each.remove_file for each in notes))
            elif self._publishing.exists():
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


def _read_note(file: Location, if_damaged: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(file.read()))
    except FileNotFoundError:
        return None
    except ValueError:
        warnings.warn(f"The checkpoint {file} is damaged, so {if_damaged}.", PipelineWarning, stacklevel=2)
        return None


def _remove_work(folders: Sequence[Location]) -> None:
    for folder in folders:
        (folder / _EFFORT).remove_file()  # first, so that what a kill leaves of the rest is never taken up
        folder.remove()


def finish_publishing(settings: Settings) -> None:
    """Complete what a killed run was publishing. For a command whose output is also its input.

    The note of it stays, by which that command then knows that its work is done.
    """
    workspace = Workspace(settings)
    with storage_errors(), ExitStack() as held:
        if workspace.partial and not workspace.partial.is_web and workspace._publishing.exists():
            workspace._take_lock(held)


@contextmanager
def open_workspace(settings: Settings, inputs: Sequence[Location]) -> Iterator[Workspace]:
    workspace = Workspace(settings)
    with storage_errors(), ExitStack() as held:
        workspace.check_places(inputs, will_lock=True)
        workspace._take_lock(held)
        held.push(workspace._tidy)
        yield workspace
