"""The package as it was at a git revision, to run beside the working tree."""

import compileall
import io
import statistics
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from benchmarks.measure import CHECKOUT, Facts


@contextmanager
def unpacked(revision: str) -> Iterator[Path]:
    """A folder that holds the revision's `pipeline`. It runs with this environment's libraries."""
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", "--", revision, "pipeline"], capture_output=True)
    if archive.returncode:
        raise click.BadParameter(archive.stderr.decode().strip(), param_hint="--against")
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(folder, filter="data")
        for code in (CHECKOUT, folder):  # so that neither is timed while it compiles a late import
            compileall.compile_dir(Path(code, "pipeline"), quiet=1)
        yield Path(folder)


def header(revision: str) -> str:
    heads = [f"{name}{side}" for name in ("seconds", "peak MB") for side in (f", {revision}", ", now", ", ratio")]
    return f"| | {' | '.join(heads)} | error, {revision} | error, now |\n|---|{'--:|' * 8}"


def row(label: str, old: list[Facts], new: list[Facts]) -> str:
    """Medians with their ranges. A ratio above 1 means that the working tree takes more."""
    for side, runs in (("the revision", old), ("the working tree", new)):
        if failure := next((each["failure"] for each in runs if "failure" in each), None):
            return f"| {label} | {side} {failure} |{' |' * 7}"
    cells = [label]
    for name, unit, style in (("seconds", 1, ".2f"), ("peak_bytes", 1e6, ",.0f")):
        sides = [[each[name] / unit for each in runs] for runs in (old, new)]
        cells += [f"{statistics.median(each):{style}} ({min(each):{style}}–{max(each):{style}})" for each in sides]
        cells.append(f"{statistics.median(sides[1]) / statistics.median(sides[0]):.3f}")
    cells += [f"{max(each['error'] for each in runs):.0e}" for runs in (old, new)]
    return f"| {' | '.join(cells)} |"
