"""Pictures of a result. Matplotlib is optional, so it is imported only when `Plots` is asked for."""

from typing import TYPE_CHECKING, Any

from pipeline.errors import require

if TYPE_CHECKING:
    from pipeline.plots.accessor import Plots as Plots


def __getattr__(name: str) -> Any:
    if name != "Plots":
        raise AttributeError(name)
    require("matplotlib", "plots")
    return require("pipeline.plots.accessor", "plots").Plots
