"""Varimax and promax rotation.

The loadings L are the components times the square roots of their variances. A rotation replaces them by L T.
The rotated components are those columns at unit length, and the rotated scores are such that scores times
components stays the same. Only a small matrix is searched for, so the loadings are read a slice at a time.
"""

import json
import math
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real

import numpy as np
import scipy.linalg
import xarray as xr

from pipeline.analysis.modes import leading_count, require_unrotated
from pipeline.core import memory
from pipeline.core.boxes import Array, Axis, Box, Grid, Index
from pipeline.core.names import MODE, OVER_MODES, STATE
from pipeline.errors import AccuracyWarning, SettingsError, suggestion
from pipeline.fitting.signs import Leaders, name_order
from pipeline.runtime.datasets import CHUNK_BYTES, MemoryOutput, label_phase, table_grid, write_fields
from pipeline.session import open_session
from pipeline.settings import Settings
from pipeline.sources.source import Field, ReadCost, Reader, Source
from pipeline.store.result import Result, open_result

METHODS = ("varimax", "promax")
_MOST_STEPS = 5000
_SETTLED = 1e-10  # the largest change of an entry of the rotation in one step
_NO_LOADING = 1e-12  # of the first mode's length; normalising a shorter row would turn rounding into a vote
_UPDATE_STATE = ("scatter", "triangle", "mean_parts", "seen")

Slices = Callable[[], Iterable[Array]]  # each call gives all the loadings again, as features × modes


def rotate(result: Result, method: str, modes: int | None, power: float, normalize: bool, settings: Settings) -> Result:
    count = _checked_count(result, method, modes, power)
    files = (result.location,) if result.location else ()
    with open_session(Source("the result", {}, {}, files=files), settings, "rotate", repeatable=False) as session:
        runtime, size = session.runtime, result.dataset.nbytes + result.state.nbytes
        labels = label_phase(result.labels(map(str, result.dataset.dims)), not settings.output)
        working = memory.Phase(client=8 * min(CHUNK_BYTES, size) + (0 if settings.output else 2 * size))
        runtime.threads = memory.threads_or_refuse([working, labels], runtime.budget, "Rotating")
        spare = runtime.budget.memory_bytes - working.peak(1, False)
        output = session.start("", 0, size)

        lengths = np.sqrt(result.dataset["explained_variance"].to_numpy()[:count])
        slices = _loadings(result, lengths / lengths[0], normalize, hold=size < spare)
        turn = varimax(slices, count)
        if method == "promax":
            turn = turn @ promax(lambda: (each @ turn for each in slices()), count, power)
        mixing = lengths[:, None] * turn  # the rotated loadings, in the basis of the principal components
        variance = np.sum(mixing**2, axis=0)
        order = np.argsort(-variance, kind="stable")
        mixing = (mixing / np.sqrt(variance))[:, order]
        mixing *= signs_by_rule(result, mixing)

        described = {"method": method, "normalize": bool(normalize)} | ({"power": power} if method == "promax" else {})
        attrs = {name: value for name, value in result.dataset.attrs.items() if name != "seen"}
        attrs |= {"id": uuid.uuid4().hex, "rotation": json.dumps(described)}
        fields = _mixed_fields(result, mixing)
        variables = _other_variables(result, mixing, variance[order], {field.name for field in fields})
        output.put(variables)
        coords = {name: variables[name] for name in result.info("labels")}
        if isinstance(output, MemoryOutput):
            output.put({field.name: xr.Variable(field.dims, _whole(field), field.attrs) for field in fields})
            return Result(output.dataset("", coords, attrs), output.dataset(STATE, (), {}))
        write_fields(output, [(field, field.chunks) for field in fields], "Rotating")
        output.publish(attrs, coords, groups=[STATE])
        assert session.workspace.output is not None
        return open_result(session.workspace.output)


def _checked_count(result: Result, method: str, modes: int | None, power: float) -> int:
    require_unrotated(result, "A rotation")
    if method not in METHODS:
        raise SettingsError(f"Unknown rotation {method!r}. {suggestion(method, METHODS)}")
    if not isinstance(power, Real) or not 1 <= power < math.inf:
        raise SettingsError(f"power must be a number of 1 or more, not {power!r}.")
    count = leading_count(result, modes)
    if count < 2:
        raise SettingsError("A rotation needs at least 2 modes that have variance.")
    if result.settings.missing == "iterate" and count < leading_count(result, None):
        raise SettingsError(
            "Under missing: iterate the fill of the gaps depends on every mode, so none can be left out of a "
            f"rotation. Rotate all, or fit with n_components: {count}."
        )
    return count


def varimax(slices: Slices, count: int) -> Array:
    """The orthogonal matrix that maximises the variance of the squared loadings (Kaiser, 1958)."""
    gram, features = np.zeros((count, count)), 0
    for loadings in slices():
        gram, features = gram + loadings.T @ loadings, features + len(loadings)
    # Symmetric loadings, as of two standardised features, would stay at the criterion's minimum without a nudge.
    upper = np.triu(np.full((count, count), 1e-3), 1)
    turn: Array = scipy.linalg.expm(upper - upper.T)
    for _ in range(_MOST_STEPS):
        gradient = -gram @ turn * np.diag(turn.T @ gram @ turn) / features
        for loadings in slices():
            turned = loadings @ turn
            gradient += loadings.T @ (turned * turned * turned)
        # The usual step, to the gradient's polar factor, can overshoot and then swing for ever. This is half of it.
        before, turn = turn, scipy.linalg.polar(gradient + (np.vdot(turn, gradient) / count + 1e-14) * turn)[0]
        if np.abs(turn - before).max() < _SETTLED:
            return turn
    message = f"The rotation had not settled after {_MOST_STEPS:,} steps. Rotate fewer modes."
    warnings.warn(message, AccuracyWarning, stacklevel=4)
    return turn


def promax(slices: Slices, count: int, power: float) -> Array:
    """The map from varimax loadings that comes nearest to their powers (Hendrickson and White, 1964)."""
    largest = np.max([np.abs(each).max(axis=0, initial=0) for each in slices()], axis=0)
    gram, target = np.zeros((2, count, count))
    for loadings in slices():
        gram += loadings.T @ loadings
        target += loadings.T @ (np.sign(loadings) * np.abs(loadings / largest) ** power)
    oblique = np.linalg.solve(gram, target)
    if np.linalg.cond(oblique / np.linalg.norm(oblique, axis=0)) > 1e6:
        raise SettingsError(f"Promax with the power {power:g} merges some of the modes. Lower it, or rotate fewer.")
    # Scaled so that each mode's scores keep the variance of its loadings.
    scaled: Array = oblique * np.linalg.norm(np.linalg.inv(oblique), axis=1)
    return scaled


def _component_slices(result: Result, count: int) -> Iterator[tuple[Field, Box, Array]]:
    for variable in result.variables:
        field = result.field("components", variable)
        grid = table_grid(field.shape)
        for number in range(grid.count):
            box = grid.box(number)[1:]
            yield field, box, np.nan_to_num(field.read((slice(0, count), *box))).reshape(count, -1).T


def _loadings(result: Result, lengths: Array, normalize: bool, hold: bool) -> Slices:
    def slices() -> Iterator[Array]:
        for _, _, components in _component_slices(result, len(lengths)):
            loadings = components * lengths
            norms = np.linalg.norm(loadings, axis=1)
            used = norms > _NO_LOADING
            yield loadings[used] / norms[used, None] if normalize else loadings[used]

    held = list(slices()) if hold else None
    return slices if held is None else lambda: held


def signs_by_rule(result: Result, mixing: Array) -> Array:
    """The signs that would make `components @ mixing` follow the rule of every fit."""
    count = mixing.shape[1]
    leaders = Leaders.of([np.zeros(0, int)] * count, np.zeros((count, 0)))
    starts: dict[str, int] = {}
    seen = 0
    for field, box, components in _component_slices(result, len(mixing)):
        ranks = name_order(field.dims[1:], field.shape[1:], box) + starts.setdefault(field.name, seen)
        leaders, seen = leaders.merge(Leaders.of([ranks] * count, (components @ mixing).T)), seen + len(ranks)
    return leaders.signs()


class _Mixed(Reader):
    """The leading modes of a field, times a matrix."""

    def __init__(self, field: Field, matrix: Array) -> None:
        self.field, self.matrix, self.axis = field, matrix, field.dims.index(MODE)
        cost = field.reader.cost
        self.cost = ReadCost(cost.work_bytes, cost.block_copies + 5, cost.resident_bytes)

    def read(self, index: Index, out: Array) -> Array:
        values = self.field.read((*index[: self.axis], slice(0, len(self.matrix)), *index[self.axis + 1 :]))
        out[...] = np.moveaxis(np.moveaxis(values, self.axis, -1) @ self.matrix[:, index[self.axis]], -1, self.axis)
        return out


def _mixed_fields(result: Result, mixing: Array) -> list[Field]:
    count, fields = len(mixing), []
    for variable in result.variables:
        field = result.field("components", variable)
        fields.append(replace(field, chunks=table_grid((count, *field.shape[1:])), reader=_Mixed(field, mixing)))
    if "scores" in result.dataset:
        field = result.field("scores")
        rows = Grid.of_cells(field.shape[:-1], max(1, CHUNK_BYTES // (8 * count)))
        grid = Grid((*rows.axes, Axis.regular(count, count)))
        fields.append(replace(field, chunks=grid, reader=_Mixed(field, np.linalg.inv(mixing).T)))
    return fields


def _whole(field: Field) -> Array:
    values = np.empty(field.shape, field.dtype)
    for box in map(field.chunks.box, range(field.chunks.count)):
        values[box] = field.read(box)
    return values


def _other_variables(result: Result, mixing: Array, variance: Array, mixed: set[str]) -> Mapping[str, xr.Variable]:
    """What the fit said of the principal modes moves to the state, where `transform` and the audit find it."""
    dataset, count = result.dataset, len(mixing)
    variables = {str(name): each for name, each in dataset.variables.items() if name not in {*mixed, "mode_shift"}}
    variables |= {f"{STATE}/{name}": each for name, each in result.state.variables.items() if name not in _UPDATE_STATE}
    variables |= {f"{STATE}/{name}": xr.Variable("principal", dataset[name].to_numpy()[:count]) for name in OVER_MODES}
    over_modes = {
        MODE: np.arange(1, count + 1),
        "explained_variance": variance,
        "explained_variance_ratio": variance / float(dataset["total_variance"]),
        "singular_values": np.sqrt(variance * (dataset.attrs["n_samples"] - 1)),
        "error_estimate": np.full(count, np.nan),
        "residual": np.full(count, np.nan),
    }
    variables |= {name: xr.Variable(MODE, values) for name, values in over_modes.items()}
    return variables | {f"{STATE}/mixing": xr.Variable(("principal", "rotated"), mixing)}
