"""Runs suites and prints a Markdown table for each."""

import json
import re
import signal
import statistics
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import click

from benchmarks import revisions
from benchmarks.measure import CHECKOUT, Facts, measure
from benchmarks.suites import SUITES, Entry

HEADER = "| | seconds | × first row | kernel s | peak MB | reads | error | |\n|---|--:|--:|--:|--:|--:|--:|---|"


class Bench:
    def __init__(self, folder: Path, seconds: float, memory: float, repeats: int, touched: float) -> None:
        self.folder, self.seconds, self.memory, self.repeats, self.touched = folder, seconds, memory, repeats, touched

    def prepare(self, entries: list[Entry]) -> None:
        stores = dict.fromkeys(each.store for each in entries)
        subprocess.run([sys.executable, "-m", "benchmarks.stores", self.folder, *stores], check=True)

    def run(self, entry: Entry, code: Path = CHECKOUT) -> Facts:
        # Into the page cache, before every run: some machines drop what has not been read for a minute.
        files = ["find", self.folder / entry.store, "-type", "f", "-exec", "cat", "{}", "+"]
        subprocess.run(files, stdout=subprocess.DEVNULL, check=True)
        store = self.folder / entry.store
        facts = measure(entry.contestant, store, entry.options, self.seconds, self.memory, code, self.touched)
        if "variances" in facts:
            expected = json.loads((self.folder / f"{entry.store}.json").read_text())
            facts["error"] = max(abs(a / b - 1) for a, b in zip(facts.pop("variances"), expected, strict=True))
        click.echo(f"{entry.label}: {facts}", err=True)
        return facts

    def first_run(self, entry: Entry) -> tuple[Entry, Facts]:
        """Climbs the entry's ladder, if it has one, to its goal or to the last step that finishes."""
        if entry.ladder is None:
            return entry, self.run(entry)
        (option, values), best = entry.ladder, None
        for value in values:
            step = entry._replace(label=f"{entry.label} ({option}={value})", options=entry.options | {option: value})
            facts = self.run(step)
            if "failure" in facts:
                return (best[0], best[1] | {"note": f"the next step {facts['failure']}"}) if best else (step, facts)
            if best and facts["error"] > best[1]["error"] / 1.1:
                return best[0], best[1] | {"note": "more steps gain nothing"}
            best = step, facts
            if facts["error"] <= entry.goal:
                break
        assert best is not None
        return best

    def beside_peers(self, entries: list[Entry], slow: float) -> list[str]:
        results = [(entry, [facts]) for entry, facts in map(self.first_run, entries)]
        for number in range(1, self.repeats):
            # In turns, since a run finds fresh memory cheaper after one that has just freed some.
            for entry, runs in reversed(results) if number % 2 else results:
                if runs[0].get("seconds", self.seconds) < (2 * slow if "ours" in entry.contestant else slow):
                    runs.append(self.run(entry))
        times = [each["seconds"] for each in results[0][1] if "seconds" in each] if results else []
        return [_row(entry.label, runs, statistics.median(times) if times else None) for entry, runs in results]

    def beside_revision(self, entry: Entry, old: Path) -> str:
        runs: dict[Path, list[Facts]] = {old: [], CHECKOUT: []}
        for number in range(self.repeats):
            for code in reversed(runs) if number % 2 else runs:  # they take turns to go first
                runs[code].append(self.run(entry, code))
        return revisions.row(entry.label, runs[old], runs[CHECKOUT])


def _row(label: str, runs: list[Facts], base: float | None) -> str:
    first = runs[0]
    if "failure" in first:
        return f"| {label} | | | | | | | {first['failure']} |"
    runs = [each for each in runs if "failure" not in each]
    seconds = statistics.median(each["seconds"] for each in runs)
    floor = label.startswith("floor")
    memory = "" if floor or not first["peak_bytes"] else f"{max(each['peak_bytes'] for each in runs) / 1e6:,.0f}"
    memory += f" (plan {first['planned_bytes'] / 1e6:,.0f})" if "under" in label else ""
    cells = [
        label,
        f"{seconds:.3g}" if seconds < 100 else f"{seconds:.0f}",
        f"{seconds / base:.2f}" if base else "",
        f"{statistics.median(each['kernel'] for each in runs):.1f}",
        memory,
        "" if floor or not first["reads"] else str(first["reads"]),
        f"{first['error']:.0e}" if "error" in first else "",
        first.get("note", ""),
    ]
    return f"| {' | '.join(cells)} |"


def _patterns(context: click.Context, option: click.Parameter, text: str) -> list[re.Pattern[str]]:
    try:
        return [re.compile(each) for each in text.split(",")]
    except re.error as error:
        raise click.BadParameter(f"{error.pattern!r} is no regular expression: {error}.") from None


@click.command(help=f"Run SUITES (default: all): {', '.join(SUITES)}.")
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)), metavar="[SUITES]...")
@click.option("--folder", type=Path, default="data/benchmark", show_default=True, help="For the stores, 32 GB in all.")
@click.option(
    "--repeats",
    type=click.IntRange(1),
    default=3,
    show_default=True,
    help="Interleaved runs of each; the median is reported.",
)
@click.option("--slow", default=15.0, show_default=True, help="A peer that takes more seconds than this runs once.")
@click.option("--seconds", default=120.0, show_default=True, help="The cap on one run, in seconds.")
@click.option("--memory", default=8.0, show_default=True, help="The cap on one run, in GB.")
@click.option("--touch", default=0.0, help="GB that each run uses and frees just before it is timed.")
@click.option("--only", default="", callback=_patterns, help="Only labels that match these regexes, split at commas.")
@click.option("--against", metavar="REVISION", help="Compare with this package at a git revision, instead of peers.")
def main(
    suites: tuple[str, ...],
    folder: Path,
    repeats: int,
    slow: float,
    seconds: float,
    memory: float,
    touch: float,
    only: list[re.Pattern[str]],
    against: str | None,
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the contestant and its files go too
    bench = Bench(folder.absolute(), seconds, memory * 1e9, repeats, touch * 1e9)
    with revisions.unpacked(against) if against else nullcontext() as old:
        for name in suites or SUITES:
            entries = [each for each in SUITES[name] if any(pattern.search(each.label) for pattern in only)]
            if old:
                entries = [each for each in entries if each.contestant == "ours"]
            bench.prepare(entries)
            rows = [bench.beside_revision(each, old) for each in entries] if old else bench.beside_peers(entries, slow)
            click.echo("\n".join([f"\n### {name}\n", revisions.header(against) if against else HEADER, *rows]))


main()
