"""A run's temporary files, from the lock to the published result.

    OUTPUT.partial/lock           held while a run lives
    OUTPUT.partial/publishing     the key of a result that is whole and on its way to OUTPUT
    OUTPUT.partial/KEY/result     the result under construction
    OUTPUT.partial/KEY/scratch    checkpoints and spools, unless the setting `scratch` moves them

KEY is a digest of the input's fingerprint and of the mathematics, so other work is never picked up.
"""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline import records
from pipeline.errors import InputError, SettingsError
from pipeline.location import Location, storage_errors
from pipeline.plans import format_bytes
from pipeline.progress import log
from pipeline.settings import Settings
from pipeline.store.checkpoints import Checkpoints
from pipeline.store.lock import LOCK, exclusive
from pipeline.store.publish import check_apart, check_free, publish
from pipeline.store.spool import ScratchLostError

_PUBLISHING = "publishing"


class Workspace:
    def __init__(self, settings: Settings) -> None:
        options = settings.storage_options
        self.overwrite = settings.overwrite
        self.output = Location.of(settings.output, options) if settings.output else None
        if self.output and self.output.is_local:  # publishing must replace a link's target, not the link
            self.output = Location.of(os.path.realpath(self.output.path))
        self.partial = self.output and Location(f"{self.output.url}.partial", options)
        # A folder of its own, since the user's scratch may hold other things and other runs.
        owner = records.digest(str(self.output)) if self.output else uuid.uuid4().hex
        parent = Location.of(settings.scratch or tempfile.gettempdir(), options)
        self.scratch_root = self.partial if self.partial and not settings.scratch else parent / f"pca-{owner}"
        self.key, self.resumable = uuid.uuid4().hex, False
        self._published_key: str | None = None

    @property
    def scratch(self) -> Location:
        return self.scratch_root / self.key / "scratch"

    @property
    def staged(self) -> Location:
        assert self.partial is not None
        return self.partial / self.key / "result"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.scratch / "checkpoints" if self.resumable else None)

    @property
    def is_published(self) -> bool:
        """Whether an interrupted run of this same work got as far as publishing, which is now complete."""
        return self._published_key == self.key

    def begin(self, fingerprint: str | None, *work: object) -> None:
        """Name the work. Whatever an earlier run left of other work is removed."""
        if self.output is None or self.partial is None:
            return
        if fingerprint is not None:
            self.key, self.resumable = records.digest((fingerprint, *work)), True
        if not self.is_published:
            check_free(self.output, self.overwrite)
        self._remove_all_but(self.key)
        if self.checkpoints.names():
            log.info("Resuming from the checkpoints in %s", self.scratch)

    @property
    def spools(self) -> Location:
        return self.scratch / "spools"

    def settle(self, route: str) -> None:
        """Name the way the work is cut up. Another memory limit can change it, and the parts then do not fit."""
        saved = self.checkpoints.load("route")
        if self.resumable and (saved is None or saved.value != route):
            if saved:
                log.info("The plan has changed, so the work starts again")
            self.checkpoints.clear()
            self.spools.remove()
            self.staged.remove()
            self.checkpoints.save("route", route)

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
        roots = {root for root in (self.partial, self.scratch_root) if root and root.is_local and root.exists()}
        return sum(root.fs.du(root.path) for root in roots)

    def publish(self) -> None:
        assert self.partial is not None and self.output is not None
        check_free(self.output, self.overwrite)  # it may have appeared during the run
        (self.partial / _PUBLISHING).write(self.key.encode())
        publish(self.staged, self.output)

    def _finish_publishing(self) -> None:
        assert self.partial is not None and self.output is not None
        if (self.partial / _PUBLISHING).exists():
            self._published_key = (self.partial / _PUBLISHING).read().decode()
            log.info("Resuming the publishing of %s", self.output)
            publish(self.partial / self._published_key / "result", self.output)

    def _remove_all_but(self, key: str | None) -> None:
        for root in {self.scratch_root, self.partial or self.scratch_root}:
            for name in set(root.children()) - {key, LOCK, _PUBLISHING}:
                (root / name).remove()
        if self.partial and not (key and self.is_published):
            (self.partial / _PUBLISHING).remove()

    def _clear(self) -> None:
        self._remove_all_but(None)
        for root in {self.scratch_root, self.partial or self.scratch_root}:
            root.remove()

    def _worth_keeping(self, error: BaseException) -> bool:
        """After bad data or settings, the rerun is other work. After anything else it can go on from here."""
        assert self.partial is not None
        if (self.partial / _PUBLISHING).exists():
            return True
        if not self.resumable:  # not begun, or not repeatable: only an earlier run's work can be of use
            for root in (self.partial, self.scratch_root):
                (root / self.key).remove()
            return bool(set(self.partial.children()) - {LOCK})
        progress = self.checkpoints.names() - {"route"}
        return bool(progress) and not isinstance(error, InputError | SettingsError | ScratchLostError)


def _check_partial_is_ours(partial: Location) -> None:
    for name in partial.children():
        if not name.startswith((LOCK, _PUBLISHING)) and (len(name) not in (16, 32) or name.strip("0123456789abcdef")):
            raise SettingsError(f"{partial} is needed for work in progress but holds {name!r}. Move it away.")


@contextmanager
def open_workspace(settings: Settings, inputs: Sequence[Location]) -> Iterator[Workspace]:
    workspace = Workspace(settings)
    output, partial = workspace.output, workspace.partial
    with storage_errors():
        if output is None or partial is None:
            check_apart(workspace.scratch_root, "scratch folder", inputs)
            try:
                yield workspace
            finally:
                workspace.scratch_root.remove()
            return
        for place, role in (
            (output, "output"),
            (partial, "output"),
            (workspace.scratch_root, "scratch folder"),
        ):
            check_apart(place, role, inputs)
        if output.holds(workspace.scratch_root):
            raise SettingsError(f"scratch lies inside the output {output}. Choose a folder outside it.")
        _check_partial_is_ours(partial)
        if not (partial / _PUBLISHING).exists():
            check_free(output, settings.overwrite)
        with exclusive(partial, output):
            try:
                workspace._finish_publishing()
                yield workspace
            except BaseException as error:
                with suppress(OSError):
                    if not workspace._worth_keeping(error):
                        workspace._clear()
                raise
            workspace._clear()
