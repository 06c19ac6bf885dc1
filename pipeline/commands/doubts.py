"""Signs that a fit is of something else than its user meant: an ID among the features, a total, a code for gaps."""

import warnings
from collections.abc import Iterator

import numpy as np

from pipeline.core.boxes import Array, Box, Grid
from pipeline.core.names import FACTOR, RECENTRED_STD, STD, WEIGHT
from pipeline.errors import PipelineWarning
from pipeline.labels.layout import Data
from pipeline.labels.selection import label_text
from pipeline.sources.arrays import DaskReader
from pipeline.sources.source import Field
from pipeline.store.result import Result

_GAP_CODES = (-999.0, -9999.0, -99999.0, -999.9, -999.99, -99.9, -99.99, -32767.0, -32768.0, 9999.0, 99999.0)
_HUGE = 9e19  # 1e20, 9.97e36, -9.99e33 and the like
_LARGEST_GLANCE = 16_000_000  # bytes of a chunk that is decoded just to look at it
_GLANCED_CELLS = 100_000
_CELLS_AT_ONCE = 1_000_000
_VARIABLE_SHARE = 0.95


def _warn(message: str) -> None:
    warnings.warn(message, PipelineWarning, stacklevel=6)


def warn_of_gap_codes(data: Data, genotypes: bool) -> None:
    """Looks at the first values of each variable for a number that usually stands for a gap."""
    for field in () if genotypes else data.layout.fields[:8]:
        computed = isinstance(field.reader, DaskReader) and field.dtype != np.int8  # may be any amount of work
        if computed or field.density is not None or field.chunks.cells * field.cell_bytes > _LARGEST_GLANCE:
            continue
        corner = Grid.of_cells(field.chunks.coalesced(_GLANCED_CELLS).steps, _GLANCED_CELLS).box(0)
        values, counts = np.unique(field.read(corner), return_counts=True)
        values, counts = values[np.isfinite(values)].astype(float), counts[np.isfinite(values)]
        if values.tolist() in ([-1, 0, 1, 2], [-9, 0, 1, 2]) and counts[0] < counts[2]:
            _warn(
                f"{field.name!r} looks like genotypes with {values[0]:g} for a missing call, but that counts as "
                "a number. Under scale: binomial a negative value is a gap. Otherwise make it NaN."
            )
        elif (code := _stray_code(values)) is not None:
            _warn(
                f"{field.name!r} holds {code:g}, far from its other values, and nothing marks that as a gap, so it "
                "counts as a number. If it is a gap, make it NaN or declare it as the _FillValue."
            )


def _stray_code(values: Array) -> float | None:
    """The lowest or highest of these sorted values, if it is such a code and further off than the others span."""
    for code, others in ((values[0], values[1:]), (values[-1], values[:-1])) if len(values) > 10 else ():
        usual = np.isclose(code, _GAP_CODES, rtol=1e-6).any() or abs(code) > max(_HUGE, 1e6 * np.abs(others).max())
        if usual and np.abs(others - code).min() > np.ptp(others) / 2:
            return float(code)
    return None


def warn_of_dominance(result: Result) -> None:
    """If one feature, sample or variable holds nearly all the variance, the modes describe little else."""
    attrs, leading = result.dataset.attrs, float(result.dataset["explained_variance_ratio"][0])
    # No feature or sample can hold more than mode 1 does, so most fits need no further look.
    if leading < _nearly_all(np.inf) and len(result.variables) == 1:
        return
    totals, count, largest = dict.fromkeys(result.variables, 0.0), 0, (0.0, "", 0)
    for variable, start, variances in _variances(result):
        totals[variable], count = totals[variable] + variances.sum(), count + int(np.count_nonzero(variances))
        largest = max(largest, (variances.max(), variable, start + int(variances.argmax())))
    total, (variance, variable, position) = sum(totals.values()), largest
    main = max(totals, key=lambda name: totals[name])
    if count > 1 and variance > _nearly_all(count) * total:
        name = _named(result, result.feature_dims(variable), position)
        name = f"{variable!r}{name and ' at '}{name}" if len(totals) > 1 else name
        _warn(
            f"The feature {name} holds nearly all the variance ({variance / total:.1%}). If it is an ID, a date, a "
            "flag or a total, leave it out with variables or select. If its units differ, use scale: std."
        )
    elif sum(each > 0 for each in totals.values()) > 1 and totals[main] > _VARIABLE_SHARE * total:
        _warn(
            f"The variable {main!r} holds nearly all the variance ({totals[main] / total:.1%}), so the others "
            "hardly count. Choose with variables, or balance them with scale: std or weights."
        )
    elif leading >= _nearly_all(np.inf) and "scores" in result.dataset:
        runs = _runs(result.field("scores"), (slice(0, 1),))
        score, position = max((np.abs(run).max(), start + int(np.abs(run).argmax())) for start, run in runs)
        share = score**2 / (attrs["n_samples"] - 1) / float(result.dataset["total_variance"])
        if attrs["n_samples"] > 2 and share > _nearly_all(attrs["n_samples"]):
            _warn(
                f"The sample {_named(result, result.sample_dims, position)} holds nearly all the variance "
                f"({share:.1%}). If it is a total, or holds a code for gaps, leave it out with select."
            )


def _nearly_all(among: float) -> float:
    """Among few, a large share is less remarkable."""
    return 0.8 if among >= 10 else 0.9 if among > 2 else 0.99


def _runs(field: Field, last: Box = ()) -> Iterator[tuple[int, Array]]:
    """A field in C order, with 0 for NaN: where each run starts, and its values. `last` fixes its last dimensions."""
    shape = field.shape[: len(field.shape) - len(last)]
    grid, start = Grid.of_cells(shape, _CELLS_AT_ONCE), 0
    for box in map(grid.box, range(grid.count)):
        values = np.nan_to_num(np.ravel(field.read((*box, *last))).astype(float))
        yield start, values
        start += len(values)


def _variances(result: Result) -> Iterator[tuple[str, int, Array]]:
    for variable in result.variables:
        names = (RECENTRED_STD, WEIGHT) if result.holds(RECENTRED_STD, variable) else (STD, FACTOR)
        for (start, std), (_, factor) in zip(*(_runs(result.field(name, variable)) for name in names), strict=True):
            yield variable, start, (std * factor) ** 2


def _named(result: Result, dims: tuple[str, ...], position: int) -> str:
    """By each dimension's own labels, or else by the first text along it, or else by position."""
    parts = []
    for dim, index in zip(dims, np.unravel_index(position, [result.dataset.sizes[dim] for dim in dims]), strict=True):
        along = {name: each for name, each in result.labels([dim]).items() if each.ndim}
        name = dim if dim in along else next((name for name, each in along.items() if each.dtype.kind in "OUT"), None)
        label = label_text(along[name][int(index)]) if name else index
        parts.append(f"{dim}={label}" if name in (dim, None) else f"{dim}={index} ({name}={label})")
    return ", ".join(parts)
