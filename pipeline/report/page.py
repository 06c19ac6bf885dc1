"""Filling the template and writing the page."""

from importlib.resources import files

from pipeline.core.location import Location, storage_errors
from pipeline.errors import SettingsError, StorageError, require
from pipeline.store.result import Result


def write_report(
    result: Result,
    output: Location,
    *,
    color: str | None = None,
    labels: Location | None = None,
    projected: Location | None = None,
    pictured_modes: int = 10,
    original: str | bool = True,
    overwrite: bool = False,
) -> None:
    """`color` is a label of the samples, or a column of the table `labels`. `projected` is an output of `transform`.

    `original` is the path of data to show beside its reconstruction. True takes the fit's own input, if it is at hand.
    """
    jinja = require("jinja2", "plots")
    require("matplotlib", "plots")
    from pipeline.plots.projected import Projected
    from pipeline.report.contents import contents_of
    from pipeline.report.labels import with_label, with_projected_label

    with storage_errors():
        _check_output(result, output, overwrite)
        others = Projected.of(projected, result) if projected else None
        if labels and color:
            result = with_label(result, labels, color)
            others = others and with_projected_label(others, labels, color)
        environment = jinja.Environment(
            autoescape=True, undefined=jinja.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
        page = template.render(contents_of(result, color, pictured_modes, original, others))
        output.write(page.encode(errors="replace"))


def _check_output(result: Result, output: Location, overwrite: bool) -> None:
    if result.location and result.location.holds(output):
        raise SettingsError(f"{output} lies inside the result. Write the report elsewhere.")
    # So that swapped arguments cannot replace data, even with --overwrite.
    if output.suffix not in (".html", ".htm"):
        raise SettingsError(f"The report is a web page, so its name must end in .html, unlike {output}.")
    if output.fs.isdir(output.path):
        raise StorageError(f"{output} is a folder. Give the name of a file.")
    if output.exists() and not overwrite:
        raise StorageError(f"{output} exists already. Add --overwrite to replace it.")
