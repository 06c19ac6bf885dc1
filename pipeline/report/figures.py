"""Plots as images inside the page."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.edgecolor": "#888888",
    "svg.fonttype": "none",  # the browser draws the text, so labels in any language that it has a font for show
    "svg.hashsalt": "report",
}


class Picture(NamedTuple):
    """An SVG for an <img> tag, where it can neither run scripts nor fetch anything."""

    source: str
    description: str


def picture(description: str, draw: Callable[[Any], object], size: tuple[float, float], panels: int = 1) -> Picture:
    image = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        figure = Figure(figsize=size, layout="constrained")
        draw(figure.subplots(1, panels))
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(image, format="svg", dpi=130, bbox_inches="tight", metadata=metadata)
    return Picture(f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}", description)
