"""`pca report`."""

from typing import Any

import click

from pipeline.cli.commands import load, main
from pipeline.cli.console import say
from pipeline.cli.options import given, settings_options
from pipeline.core.location import Location


@main.command()
@click.argument("result")
@click.argument("output", metavar="OUT.html")
@click.option("--color", metavar="LABEL", help="Colour the samples by this label. Default: one that groups them.")
@click.option("--labels", metavar="TABLE", help="A CSV or TSV with the samples' IDs and the column for --color.")
@click.option("--projected", metavar="SCORES", help="An output of transform, to draw over the fitted samples.")
@click.option("--modes", type=click.IntRange(0), default=10, metavar="COUNT", help="Modes to picture. Default: 10.")
@click.option("--input", "data", metavar="PATH", help="Data whose first sample is shown beside its reconstruction.")
@click.option("--no-input", is_flag=True, help="Show no sample of the fit's input, even if it is at hand.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier page.")
@settings_options(["storage_options"])
def report(
    result: str,
    output: str,
    color: str | None,
    labels: str | None,
    projected: str | None,
    modes: int,
    data: str | None,
    no_input: bool,
    overwrite: bool,
    **options: Any,
) -> None:
    """Write one self-contained web page about RESULT: its plots, accuracy, extremes and settings."""
    if data and no_input:
        raise click.UsageError("Give --input or --no-input, not both.")
    if labels and not color:
        raise click.UsageError("--labels needs --color, to name its column.")
    from pipeline.report import write_report

    values = given(options)
    page = Location.of(output, values.get("storage_options"))
    write_report(
        load(result, values)._result,
        page,
        color=color,
        labels=Location.of(labels, values.get("storage_options")) if labels else None,
        projected=Location.of(projected, values.get("storage_options")) if projected else None,
        pictured_modes=modes,
        original=data or not no_input,
        overwrite=overwrite,
    )
    say(f"Wrote {page}")
