"""The report's tables, as plain text. The template escapes it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.analysis.significance import north
from pipeline.core.location import redact
from pipeline.errors import listing
from pipeline.plots.cells import Cells
from pipeline.plots.style import share_text
from pipeline.store.result import Result

_LISTED = 8
_LONGEST_SETTING = 500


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


def extreme_samples(scores: Cells, count: int) -> list[list[Table]]:
    """For each mode, both ends. The labels of all modes are fetched together, so each chunk is read once."""
    listed = min(_LISTED, max(1, count // 2))
    ends = [end for each in scores.extremes for end in each]
    labels = _labels(scores, [end.positions[:listed] for end in ends])
    tables = [
        _table(f"{'Lowest' if number % 2 else 'Highest'} scores", own, "Score", end.values[:listed])
        for number, (end, own) in enumerate(zip(ends, labels, strict=True))
    ]
    return [tables[start : start + 2] for start in range(0, len(tables), 2)]


def largest_loadings(loadings: Mapping[str, Cells]) -> list[Table]:
    """For each mode, over all the variables."""
    found: list[list[tuple[float, dict[str, str]]]] = [[] for _ in next(iter(loadings.values())).extremes]
    for variable, cells in loadings.items():
        largest = [each.largest for each in cells.extremes]
        named = {"variable": variable} if len(loadings) > 1 or not cells.dims else {}
        labels = _labels(cells, [each.positions[:_LISTED] for each in largest])
        for entries, each, own in zip(found, largest, labels, strict=True):
            entries += [(value, named | label) for value, label in zip(each.values[:_LISTED], own, strict=True)]
    best = [sorted(entries, key=lambda entry: -abs(entry[0]))[:_LISTED] for entries in found]
    return [_table("Largest loadings", [e[1] for e in each], "Loading", [e[0] for e in each]) for each in best]


def _labels(cells: Cells, groups: Sequence[Any]) -> list[list[dict[str, str]]]:
    columns = cells.describe(np.concatenate(groups))
    ends = np.cumsum([len(each) for each in groups])
    return [
        [{name: column[i] for name, column in columns.items()} for i in range(end - len(group), end)]
        for group, end in zip(groups, ends, strict=True)
    ]


def _table(caption: str, labels: Sequence[Mapping[str, str]], head: str, values: Any) -> Table:
    names = list(dict.fromkeys(name for each in labels for name in each))
    numbers = [each.removesuffix(".") for each in _numbers(values, "#.4g")]
    rows = [[*(each.get(name, "") for name in names), number] for each, number in zip(labels, numbers, strict=True)]
    return Table(caption, [*names, head], rows)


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
