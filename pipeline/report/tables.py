"""The report's tables, as plain text. The template escapes it."""

import json
from collections.abc import Mapping, Sequence
from heapq import nlargest
from typing import Any, NamedTuple

import numpy as np

from pipeline.analysis.significance import north
from pipeline.core.location import redact
from pipeline.errors import listing
from pipeline.plots.cells import Cells, Ranking
from pipeline.plots.style import share_text
from pipeline.store.result import Result

_LISTED = 8
_LONGEST_SETTING = 500
_Row = tuple[dict[str, str], float]  # a cell's labels by name, and its value


class Table(NamedTuple):
    caption: str
    heads: Sequence[str]
    rows: Sequence[Sequence[str]]


def variances(result: Result) -> Table:
    dataset = result.dataset
    shares = dataset["explained_variance_ratio"].to_numpy()
    columns = {
        "Mode": [str(number + 1) for number in range(len(shares))],
        "Variance": _numbers(dataset["explained_variance"], ".6g"),
        "Share": list(map(share_text, shares)),
        "Cumulative": list(map(share_text, shares.cumsum())),
    }
    if not result.method:
        columns["Separated"] = ["yes" if each else "no" for each in north(result)["separated"].to_numpy()]
    for head, name in (("Error estimate", "error_estimate"), ("Residual", "residual")):
        if name in dataset:
            columns[head] = _numbers(dataset[name], ".0e")
    return Table("", list(columns), list(zip(*columns.values(), strict=True)))


def extreme_samples(scores: Cells, count: int, color: str | None) -> list[list[Table]]:
    """A table of the highest scores for each mode, and then one of the lowest for each."""
    most = min(_LISTED, max(1, count // 2))
    rows = _labelled(scores, [end for each in scores.extremes for end in each], most, color)
    ends = (("Highest scores", rows[::2]), ("Lowest scores", rows[1::2]))
    return [[_table(caption, "Score", each) for each in by_mode] for caption, by_mode in ends]


def largest_loadings(loadings: Mapping[str, Cells]) -> list[Table]:
    """For each mode, over all the variables."""
    by_mode: list[list[_Row]] = [[] for _ in next(iter(loadings.values())).extremes]
    for variable, cells in loadings.items():
        named = {"variable": variable} if len(loadings) > 1 or not cells.dims else {}
        for rows, own in zip(by_mode, _labelled(cells, [each.largest for each in cells.extremes]), strict=True):
            rows += [(named | labels, value) for labels, value in own]
    return [_table("Largest loadings", "Loading", nlargest(_LISTED, rows, lambda row: abs(row[1]))) for rows in by_mode]


def _labelled(
    cells: Cells, lists: Sequence[Ranking], most: int = _LISTED, wanted: str | None = None
) -> list[list[_Row]]:
    """The first entries of each list. All their labels are fetched together, so that each chunk is read once."""
    columns = cells.describe(np.concatenate([each.positions[:most] for each in lists]), wanted)
    labels = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [[(next(labels, {}), value) for value in each.values[:most]] for each in lists]


def _table(caption: str, head: str, rows: Sequence[_Row]) -> Table:
    names = list(dict.fromkeys(name for labels, _ in rows for name in labels))
    cells = [[*(labels.get(name, "") for name in names), f"{value:#.4g}".removesuffix(".")] for labels, value in rows]
    return Table(caption, [*names, head], cells)


def _numbers(values: Any, style: str) -> list[str]:
    return ["–" if np.isnan(each) else format(each, style) for each in np.asarray(values)]


def settings(result: Result) -> list[tuple[str, str]]:
    return [(name, _setting(value)) for name, value in result.info("settings").items() if value is not None]


def _setting(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SETTING else f"{text[:_LONGEST_SETTING]}…"


def provenance(result: Result) -> list[tuple[str, str]]:
    attrs = result.dataset.attrs
    variables = (
        f"{name} ({', '.join(each['dims'])})" + (f" in {each['attrs']['units']}" if "units" in each["attrs"] else "")
        for name, each in result.variables.items()
    )
    facts = {
        "input": redact(listing(result.info("input"))) or "an array in memory",
        "variables": listing(variables),
        "solver": f"{attrs['solver']}, in {attrs['precision']}",
        "reads of the input": str(attrs["passes"]),
        "rotation": str(attrs.get("rotation", "")),
        "total variance": f"{float(result.dataset['total_variance']):.6g}",
        "fingerprint": attrs["fingerprint"],
        "versions": ", ".join(f"{name} {version}" for name, version in result.info("versions").items()),
    }
    return [(name, text) for name, text in facts.items() if text]
