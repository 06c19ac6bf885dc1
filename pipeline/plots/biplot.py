"""Arrows for the features that weigh most in the plane of two modes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from pipeline.grid import Array
from pipeline.plots.cells import Cells, Ranking
from pipeline.plots.style import RED, literal

_LETTERING: dict[str, Any] = {
    "color": RED,
    "fontsize": "small",
    "bbox": {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.5},
}


def draw_arrows(ax: Axes, scores: Cells, loadings: Mapping[str, Cells], rows: Sequence[int], most: int) -> None:
    """One factor stretches all the arrows, and the axes are equal, so that angles and projections are true."""
    arrows = sorted(
        (
            arrow
            for variable, cells in loadings.items()
            for arrow in _longest(cells, rows, most, variable, len(loadings))
        ),
        key=lambda arrow: -np.hypot(*arrow[1]),
    )[:most]
    reach = max(abs(end) for row in rows for end in scores.extremes[row].span)
    factor = 0.8 * reach / (float(np.hypot(*arrows[0][1])) or 1)
    taken: list[Array] = []
    for name, loading in arrows:
        tip = loading * factor
        ax.annotate("", tuple(tip), (0, 0), arrowprops={"arrowstyle": "->", "color": RED, "shrinkA": 0, "shrinkB": 0})
        place = tip * 1.04
        while any((np.abs(place - other) < (0.04 * len(name) * reach, 0.08 * reach)).all() for other in taken):
            place = place + np.array([0, np.copysign(0.02 * reach, tip[1])])
        taken.append(place)
        if np.hypot(*(place - tip)) > 0.1 * reach:
            ax.plot(*np.transpose([tip, place]), ":", color=RED, linewidth=0.6)
        side = "bottom" if tip[1] > 0 else "top"
        ax.text(place[0], place[1], literal(name, 30), ha="center", va=side, in_layout=False, **_LETTERING)
        ax.update_datalim([place * (1.25, 1.1)])
    ax.set_aspect("equal", adjustable="datalim")
    ax.autoscale()
    scales = (lambda score: score / factor, lambda loading: loading * factor)
    for axis in (ax.secondary_xaxis("top", functions=scales), ax.secondary_yaxis("right", functions=scales)):
        axis.tick_params(colors=RED, labelsize="small")
    ax.child_axes[-2].set_xlabel("Loading", color=RED)


def _longest(cells: Cells, rows: Sequence[int], most: int, variable: str, variables: int) -> list[tuple[str, Array]]:
    ranking = Ranking()
    for box, values in cells.blocks(rows):
        ranking = ranking.offer(np.hypot(*values), box, cells.shape, most)
    names = cells.names(ranking.positions)
    if variables > 1 or not cells.dims:
        names = [f"{variable} {name}".strip() for name in names]
    return list(zip(names, cells.take(rows, ranking.positions).T, strict=True))
