"""Each mode's share of the variance, how well the sample pins it down, and the running total."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pipeline.analysis.significance import north
from pipeline.core.boxes import Array
from pipeline.plots.style import BLUE, RED
from pipeline.store.result import Result


def sampling_errors(result: Result, effective_samples: float | str | None) -> Array:
    """As shares of the variance. NaN for rotated modes, whose variances are no eigenvalues."""
    errors: Array = north(result, effective_samples)["eigenvalue_error"].to_numpy()
    return errors / float(result.dataset["total_variance"])


def draw_scree(ax: Axes, result: Result, sampling: Array, log: bool) -> None:
    dataset = result.dataset
    shares = 100 * dataset["explained_variance_ratio"].to_numpy()
    modes = np.arange(1, len(shares) + 1)
    errors = None if np.isnan(sampling).all() else 100 * sampling
    label = "Each mode" if errors is None else "Each mode, with sampling error"
    size = 5 if len(modes) <= 40 else 2
    each = ax.errorbar(modes, shares, errors, fmt="o-", color=BLUE, markersize=size, linewidth=1, capsize=size / 2)
    ax.set(xlabel="Mode", ylabel="Share of variance", xlim=(0.5, len(modes) + 0.5))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if log:
        ax.set_yscale("log", nonpositive="mask")
    else:
        ax.set_ylim(bottom=0)
    ax.yaxis.set_major_formatter("{x:g}%")

    totals = ax.twinx()
    (running,) = totals.plot(modes, shares.cumsum(), "s--", color=RED, markersize=size * 0.7, linewidth=1)
    totals.set_ylim(0, 103)
    totals.set_ylabel("Cumulative share", color=RED)
    totals.yaxis.set_major_formatter(PercentFormatter())
    ax.legend(
        [each, running], [label, "Cumulative"], loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False
    )
    if not dataset.attrs["converged"]:
        ax.set_xlabel("Mode (the fit missed its tolerance)")
