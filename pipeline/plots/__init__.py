"""Pictures of a result. Matplotlib is imported only once one is drawn."""

from pipeline.plots.accessor import Plots

__all__ = ["Plots"]
