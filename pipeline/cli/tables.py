"""A result's summary, as a table or as JSON."""

import json
import math
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from pipeline.model import Model

_PLAIN = ("format_version", "solver", "precision", "passes", "rank", "n_samples", "n_features")
_COLUMNS = {
    "explained_variance": ("variance", ".6g"),
    "explained_variance_ratio": ("ratio", ".6f"),
    "cumulative_ratio": ("cumulative", ".6f"),
    "error_estimate": ("error", ".0e"),
    "mode_shift": ("moved (degrees)", ".3g"),
}


def summary(model: "Model") -> dict[str, Any]:
    dataset = model._result.dataset
    modes = {
        str(name): [None if not math.isfinite(value) else value for value in each.to_numpy().tolist()]
        for name, each in dataset.variables.items()
        if each.dims == ("mode",)
    }
    return {
        **{name: dataset.attrs[name] for name in _PLAIN},
        "converged": bool(dataset.attrs["converged"]),
        "understood": model._result.understood,
        "n_components": dataset.sizes["mode"],
        "total_variance": float(dataset["total_variance"]),
        **modes,
        "cumulative_ratio": list(accumulate(modes["explained_variance_ratio"])),
        **{name: json.loads(dataset.attrs[name]) for name in ("input", "sample_dims", "settings", "versions")},
        "variables": list(model._result.variables),
        "rotation": model._result.method,
    }


def print_modes(model: "Model") -> None:
    facts = summary(model)
    columns = [["mode", *map(str, facts["mode"])]]
    columns += [
        [title, *("-" if value is None else format(value, style) for value in facts[name])]
        for name, (title, style) in _COLUMNS.items()
        if name in facts
    ]
    widths = [max(map(len, column)) for column in columns]
    for number, row in enumerate(zip(*columns, strict=True)):
        click.secho("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)), bold=number == 0)
    reads = "1 read" if facts["passes"] == 1 else f"{facts['passes']} reads"
    verdict = "met" if facts["converged"] else "MISSED"
    click.echo(
        f"\n{facts['n_samples']:,} samples × {facts['n_features']:,} features; {facts['solver']} in {reads}; "
        f"tolerance {facts['settings']['tolerance']:g} {verdict}"
    )
    if rotation := facts["rotation"]:
        overlap = "; they overlap, so their ratios do not add up" if rotation["method"] == "promax" else ""
        click.echo(f"The modes are rotated by {rotation['method']}{overlap}")
