"""Values over a plane: maps, images and sections. Beyond the pixels that a figure has, cells are averaged."""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

from pipeline.core.boxes import Array, Box, whole
from pipeline.plots.cells import BLOCK_CELLS, Cells, bin_of, texts
from pipeline.plots.rulers import Ruler, eastward, geography, numbers, western_edge
from pipeline.plots.style import GAP, has_projection, literal, unprojected

LONGEST_SIDE = 900
MOST_MARKERS = 20_000
_MOST_TICKS = 30
_PRESSURE = {"pa", "hpa", "mb", "mbar", "millibar", "millibars", "dbar"}
_PROJECTED = {
    "projection_x_coordinate": "x",
    "projection_y_coordinate": "y",
    "grid_longitude": "x",
    "grid_latitude": "y",
}


def plane_of(cells: Cells) -> tuple[str, ...]:
    """The dimensions that one picture spans: those of latitude and longitude, or else the two longest."""
    if rulers := geography(cells):
        spanned = {dim for each in rulers if each.label is not None for dim in each.label.dims}
        if len(spanned) <= 2:
            return tuple(dim for dim in cells.dims if dim in spanned)
    sizes = cells.field.sizes
    longest = sorted((dim for dim in cells.dims if sizes[dim] > 1), key=lambda dim: -sizes[dim])[:2]
    return tuple(dim for dim in cells.dims if dim in (longest or cells.dims[:1]))


def draw_plane(ax: Axes, cells: Cells, row: int, is_image: bool, **colours: Any) -> ScalarMappable:
    rulers = geography(cells)
    if rulers is None and has_projection(ax) and (axes := _projected_axes(cells)):
        return _rectangles(ax, cells, row, (axes[0].name, axes[1].name), axes, colours)
    if rulers is None:
        return _section(unprojected(ax), cells, row, is_image, colours)
    if has_projection(ax):  # without this, cartopy takes degrees for the projection's own coordinates
        colours["transform"] = import_module("cartopy.crs").PlateCarree()
    east, north = rulers
    assert east.label is not None and north.label is not None
    if east.label.ndim == north.label.ndim == 1 and east.label.dims != north.label.dims:
        dims = (str(north.label.dims[0]), str(east.label.dims[0]))
        drawn = _rectangles(ax, cells, row, dims, (north, east), colours)
    else:
        drawn = _curvilinear(ax, cells, row, rulers, colours) or _points(ax, cells, row, rulers, colours)
    ax.set_facecolor(GAP if len(cells.dims) == 2 else "white")
    if has_projection(ax):  # the projection sets the shape, and has no ticks in degrees
        return drawn
    east.dress(ax.xaxis)
    north.dress(ax.yaxis)
    # Shapes are undistorted at the middle latitude, unless the map would then be a thin strip.
    (west_end, east_end), (south_end, north_end) = ax.get_xlim(), ax.get_ylim()
    width = (east_end - west_end) * max(math.cos(math.radians((south_end + north_end) / 2)), 0.2)
    ax.set_box_aspect(float(np.clip((north_end - south_end) / width, 0.2, 1.5)))
    return drawn


def _projected_axes(cells: Cells) -> tuple[Ruler, Ruler] | None:
    """The y and x of a grid that is laid out in some map projection."""
    found = {}
    for ruler in (Ruler.of(cells, dim) for dim in cells.dims):
        if ruler.label is not None:
            found[_PROJECTED.get(ruler.label.attrs.get("standard_name", ""), ruler.name.lower())] = ruler
    return (found["y"], found["x"]) if found.keys() == {"y", "x"} else None


def _averaged(cells: Cells, row: int, pixel_of: Callable[[Box], Array], shape: tuple[int, ...]) -> Array:
    """The mean of the cells in each pixel. A cell whose pixel is negative has no place."""
    sums, counts = np.zeros(math.prod(shape)), np.zeros(math.prod(shape))
    for box, (values,) in cells.blocks([row]):
        pixels = pixel_of(box)
        known = ~np.isnan(values) & (pixels >= 0)
        np.add.at(sums, pixels[known], values[known])
        np.add.at(counts, pixels[known], 1.0)
    return (sums / np.where(counts > 0, counts, np.nan)).reshape(shape)


def _coarsened(cells: Cells, row: int, bins: list[Array]) -> Array:
    """The mean in each pixel. `bins` holds, for each of the two dimensions, the pixel of each position."""
    shape = (int(bins[0].max()) + 1, int(bins[1].max()) + 1)
    return _averaged(cells, row, lambda box: (bins[0][box[0], None] * shape[1] + bins[1][box[1]]).ravel(), shape)


def _runs(size: int) -> Array:
    """The pixel of each of this many positions."""
    return np.arange(size) // -(-size // LONGEST_SIDE)


def _rectangles(
    ax: Axes, cells: Cells, row: int, dims: tuple[str, ...], rulers: tuple[Ruler, Ruler], colours: dict[str, Any]
) -> ScalarMappable:
    """`dims` and `rulers` are the vertical and the horizontal one. Labels may come in any order."""
    bins, centres = {}, []
    for dim, ruler in zip(dims, rulers, strict=True):
        size = cells.field.sizes[dim]
        places = np.arange(size, dtype=float) if ruler.label is None else numbers(ruler.label.to_numpy())
        places = eastward(places, western_edge(places)) if ruler.is_longitude else places
        bins[dim] = _runs(size)[places.argsort(kind="stable").argsort()]
        centres.append(np.bincount(bins[dim], places) / np.bincount(bins[dim]))
    values = _coarsened(cells, row, [bins[dim] for dim in cells.dims])
    values = values if dims == cells.dims else values.T
    placed = [np.isfinite(each) for each in centres]
    return ax.pcolormesh(
        centres[1][placed[1]],
        centres[0][placed[0]],
        values[np.ix_(*placed)],
        shading="nearest",
        rasterized=True,
        **colours,
    )


def _section(ax: Axes, cells: Cells, row: int, is_image: bool, colours: dict[str, Any]) -> ScalarMappable:
    ax.set_facecolor(GAP)
    if is_image or not any(cells.along(dim) for dim in cells.dims):
        height, width = cells.shape
        values = _coarsened(cells, row, [_runs(height), _runs(width)])
        ax.set(xticks=[], yticks=[])
        ax.set_box_aspect(float(np.clip(height / width, 0.2, 3)))
        return ax.imshow(values, extent=(-0.5, width - 0.5, height - 0.5, -0.5), aspect="auto", **colours)
    # Height or time goes up the page, and latitude or longitude across.
    dims = tuple(sorted(cells.dims, key=lambda dim: Ruler.of(cells, dim).is_degrees))
    vertical, horizontal = (Ruler.of(cells, dim) for dim in dims)
    drawn = _rectangles(ax, cells, row, dims, (vertical, horizontal), colours)
    for dim, ruler, axis in zip(dims, (vertical, horizontal), (ax.yaxis, ax.xaxis), strict=True):
        ruler.dress(axis)
        label = next(iter(cells.along(dim).values()), None)
        if ruler.label is None and label is not None and label.size <= _MOST_TICKS:
            axis.set_ticks(range(label.size), [literal(each, 20) for each in texts(label.to_numpy())])
            axis.set_label_text(literal(dim))
    attrs = {} if vertical.label is None else vertical.label.attrs
    if attrs.get("positive") == "down" or str(attrs.get("units")).lower() in _PRESSURE:
        ax.yaxis.set_inverted(True)
    return drawn


def _thinned(cells: Cells, ruler: Ruler, index: list[Array]) -> Array:
    """The label at these positions along each dimension."""
    assert ruler.label is not None
    by_dim = dict(zip(cells.dims, index, strict=True))
    part = ruler.label.isel(by_dim, missing_dims="ignore").compute()
    return np.asarray(part.set_dims({dim: len(each) for dim, each in by_dim.items()}).to_numpy(), float)


def _curvilinear(
    ax: Axes, cells: Cells, row: int, rulers: tuple[Ruler, Ruler], colours: dict[str, Any]
) -> ScalarMappable | None:
    """None where the mesh has holes, folds or a pole, which would smear cells across the map."""
    if len(cells.dims) != 2:
        return None
    bins = [_runs(size) for size in cells.shape]
    middles = [(np.bincount(each, np.arange(len(each))) // np.bincount(each)).astype(int) for each in bins]
    east, north = (_thinned(cells, ruler, middles) for ruler in rulers)
    if not np.isfinite(east + north).all():
        return None
    east = np.unwrap(np.unwrap(east, period=360, axis=1), period=360, axis=0)
    if max(np.abs(np.diff(east, axis=axis)).max(initial=0) for axis in (0, 1)) > 60:
        return None
    corners = map(_corners, (east, north))
    return ax.pcolormesh(*corners, _coarsened(cells, row, bins), shading="flat", rasterized=True, **colours)


def _corners(centres: Array) -> Array:
    padded = np.pad(centres, 1, mode="reflect", reflect_type="odd")
    return np.asarray((padded[1:, 1:] + padded[1:, :-1] + padded[:-1, 1:] + padded[:-1, :-1]) / 4)


def _points(ax: Axes, cells: Cells, row: int, rulers: tuple[Ruler, Ruler], colours: dict[str, Any]) -> ScalarMappable:
    """Stations, or the cells of an unstructured mesh."""
    east, north = rulers
    if cells.size <= MOST_MARKERS:
        x, y = (each.at(cells, whole(cells.shape)) for each in rulers)
        size = float(np.clip(40_000 / cells.size, 4, 60))
        outline: dict[str, Any] = {"edgecolors": GAP, "linewidths": 0.5 * (size > 20)}
        return ax.scatter(
            eastward(x, western_edge(x)), y, size, cells.read([row])[0], rasterized=True, **outline, **colours
        )

    step = math.ceil((cells.size / BLOCK_CELLS) ** (1 / len(cells.dims)))
    some = _thinned(cells, east, [np.arange(0, size, step) for size in cells.shape]).ravel()
    span, edge = east.span(cells), western_edge(np.floor(some))
    if edge > np.floor(np.nanmin(some)):
        span = (edge, float(np.nanmax(eastward(some, edge))) + 1)
    else:
        edge = -np.inf
    spans = (north.span(cells), span)
    side = min(LONGEST_SIDE, math.isqrt(cells.size // 4))

    def pixel_of(box: Box) -> Array:
        y, x = north.at(cells, box), eastward(east.at(cells, box), edge)
        pixels = bin_of(np.nan_to_num(y), spans[0], side) * side + bin_of(np.nan_to_num(x), spans[1], side)
        return np.where(np.isfinite(x + y), pixels, -1)

    values = _averaged(cells, row, pixel_of, (side, side))
    if has_projection(ax):  # cartopy would resample an image, and lose the part of it beyond 180°
        y, x = (np.linspace(*each, side + 1) for each in spans)
        return ax.pcolormesh(x, y, values, rasterized=True, **colours)
    return ax.imshow(values, extent=(*spans[1], *spans[0]), origin="lower", aspect="auto", **colours)
