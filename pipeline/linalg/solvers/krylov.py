"""For data that is large both ways: block Lanczos on S = AᵀA, one read a step.

The basis Q is kept orthonormal in full, so that S Q = Q H + P B holds, where P is the next block. Ritz
pairs and their residuals then come from H and B alone. A basis that outgrows its room is restarted from
its leading Ritz vectors (Wu and Simon, 2000), which keeps that form.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.records import record
from pipeline.errors import ResourceError
from pipeline.kernels.device import STRIP, Device
from pipeline.kernels.totals import Product
from pipeline.linalg.operator import UNIT_ROUNDOFF, Operator
from pipeline.linalg.solvers.bases import Basis, Tall, combine, orthonormal, remove_span
from pipeline.linalg.solvers.solver import (
    DEFAULT_MODES,
    PRODUCT_RATE,
    SPARSE_RATE,
    THIN_SHARE,
    Cost,
    Shape,
    Solver,
    Spectrum,
    Target,
    relative,
)

MOST_STEPS = 100
_PROOF_STEPS, _FLAT_STEPS = 4, 6
_CACHED_ROWS = 4096  # a block this short stays in a core's own cache
_LEAST_SPARE = 10  # columns beyond the wanted modes; they open the gap that sets the rate
_CLEAR_OF_ROUNDING = 1e-12  # of a direction's squared length in the image, over the largest eigenvalue's square
_LIKE_ROUNDINGS = 128  # a kernel sums some hundreds of terms in one register, and each may lose a part of one
_SLIP_SAFETY = 3  # a slip is the difference of the two products' errors, but an eigenvalue has their sum
_DENSE_SPARE = 76  # products with about so many columns take as long as reading the data
_FIRST_OPEN_BLOCK = 96
_SAMPLES = tuple(slice(first, None, 8) for first in (0, 3, 6))  # of the segments
_SAMPLING_SECONDS = 0.1  # of a step, from which it pays to start from those


def costs(shape: Shape) -> list[Cost]:
    spares = (_DENSE_SPARE, 44, 24, _LEAST_SPARE) if shape.density is None else (20, _LEAST_SPARE)
    blocks = [shape.modes + max(spare, spare * shape.modes // 150) for spare in spares]
    if shape.compiled:
        blocks = sorted({-(-block // STRIP) * STRIP for block in blocks}, reverse=True)
    if shape.open_ended:  # the number of modes is unknown, so ask for all the room there is
        blocks = [1024, 512, 256, 128, *blocks]
    options = [_cost(shape, min(block, shape.short), depth) for block in blocks for depth in (8, 5, 3)]
    return options if shape.open_ended else sorted(options, key=lambda cost: cost.passes)


def proof_cost(shape: Shape) -> Cost:
    """Of `prove`, when its first step is enough."""
    return _cost(shape, -(-(shape.modes + _LEAST_SPARE) // STRIP) * STRIP, depth=_PROOF_STEPS, steps=1)


def _cost(shape: Shape, block: int, depth: int, steps: int = 0) -> Cost:
    basis = min(depth * block, shape.short)
    typical = min(block, max(_FIRST_OPEN_BLOCK, 2 * shape.modes)) if shape.open_ended else block
    # A guess for eigenvalues that fall as a power law; the solver itself stops on its error estimate.
    steps = steps or round(1 + 6 / np.log1p(1.3 * typical / shape.modes)) + (depth < 5)
    steps = min(steps, -(-shape.short // block))
    dense_rate = PRODUCT_RATE[shape.itemsize] * (1 if shape.compiled and shape.itemsize == 4 else THIN_SHARE)
    sparse_rate = SPARSE_RATE[shape.compiled] * (2 if shape.short <= _CACHED_ROWS else 1)
    rate = dense_rate if shape.density is None else sparse_rate / shape.density
    basis_rate = PRODUCT_RATE[8] * shape.solving_gain
    seconds = steps * 4 * shape.short * typical * (shape.long / rate + (basis + 3 * typical) / basis_rate)
    column = 8 * shape.short
    small = 6 * 8 * basis**2
    return Cost(
        Product(np.broadcast_to(0.0, (shape.short, block)), with_squares=True),
        passes=steps,
        seconds=seconds,
        solve_bytes=column * (basis + max(4 * block, block + basis // 2)) + small,
        held_bytes=column * basis,
        basis=basis,
    )


@record
class Lanczos(NamedTuple):
    basis: Basis  # Q, by blocks
    projected: Array  # H
    block: Tall  # P
    coupling: Array  # B
    rounding: Array  # the largest error seen so far in each Ritz value's row of H
    slips: Array  # the error seen in each diagonal entry of H
    steps: int
    peak: float = 0.0  # the most that one row of A can give to a Ritz value
    spectrum: Spectrum | None = None  # once finished

    @property
    def nbytes(self) -> int:
        return int(8 * self.block.shape[0] * (len(self.projected) + self.block.shape[1]))

    def moved(self, by: Callable[[Any], Any]) -> "Lanczos":
        return self._replace(basis=tuple(map(by, self.basis)), block=by(self.block))


def solve(operator: Operator, target: Target, cost: Cost) -> Spectrum:
    open_ended = isinstance(target.n_components, float)
    width = min(cost.kernel.width, _FIRST_OPEN_BLOCK) if open_ended else cost.kernel.width
    random = np.random.default_rng([target.seed, 0])
    if cost.seconds > _SAMPLING_SECONDS * cost.passes and operator.can_sample and not open_ended:
        start = operator.once("start", lambda: _sampled_start(operator, target, width, random))
    else:
        start = random.standard_normal((operator.size, width))
    return _iterate(operator, target, cost, start, is_proof=False)


def prove(operator: Operator, target: Target, cost: Cost, guess: Array) -> Spectrum:
    """A few steps from vectors that should be nearly right. The errors say whether they were."""
    return _iterate(operator, target, cost, guess, is_proof=True)


def _sampled_start(operator: Operator, target: Target, width: int, random: np.random.Generator) -> Array:
    """The first steps only find the modes roughly, and a share of the data does that as well as all of it.

    A mode that lives in the other segments must still be found, so noise is added. The steps that shrink it to
    √tolerance also grow its share of such a mode, √(spare / size) in the spare columns, to several times 1.
    """
    modes = target.n_components or DEFAULT_MODES
    start = orthonormal(random.standard_normal((operator.size, width)), host := Device())
    noise = 8 * np.sqrt(target.tolerance * operator.size / max(width - modes, 1))
    if noise > 2:
        return np.asarray(start)
    for share in _SAMPLES:
        if not (image := operator.sampled_product(start, share)).any() or not np.isfinite(image).all():
            continue
        image /= np.abs(image).max()
        start = orthonormal(image @ np.linalg.eigh(start.T @ image)[1][:, ::-1], host)
    sizes = np.where(np.arange(width) < modes, noise, max(noise, 1)) / np.sqrt(operator.size)
    return np.asarray(start + random.standard_normal(start.shape) * sizes)


def _iterate(operator: Operator, target: Target, cost: Cost, start: Array, is_proof: bool) -> Spectrum:
    nothing, device = np.zeros((0, 0)), operator.device
    state = operator.iterate(
        Lanczos(
            (),
            nothing,
            orthonormal(device.put(start), device),
            np.zeros((start.shape[1], 0)),
            np.zeros(0),
            np.zeros(0),
            0,
        ),
        lambda state: _step(state, operator, target, cost, is_proof),
        lambda state: state.spectrum is not None,
    )
    assert state.spectrum is not None
    return state.spectrum


def _step(state: Lanczos, operator: Operator, target: Target, cost: Cost, is_proof: bool) -> Lanczos:
    random, block = np.random.default_rng([target.seed, state.steps + 1]), state.block
    basis, width, device = (*state.basis, block), block.shape[1], operator.device
    image, _, own_peak, lengths = operator.product(device.get(block), last=is_proof and not state.steps)
    peak = state.peak + (0 if own_peak is None else float(own_peak[0]))
    unit = 2.0 ** np.floor(np.log2(operator.total))  # of the image from here on, so that it can be squared
    image = device.put(np.divide(image, unit, out=image))
    overlap = remove_span(image, basis, device, most_cancelled=1e4) * unit
    projected = np.hstack([np.vstack([state.projected, state.coupling]), overlap])
    values, mixing = np.linalg.eigh((projected + projected.T) / 2)
    values, mixing = values[::-1], mixing[:, ::-1]
    scale = values[0]

    # S is symmetric, so whatever asymmetry H has is the products' rounding.
    rounding = np.linalg.norm((projected - projected.T) / scale @ mixing, axis=0) * scale
    rounding[: len(state.rounding)] = np.maximum(rounding[: len(state.rounding)], state.rounding[: len(rounding)])
    # No asymmetry shows the diagonal's. But qᵀ(Aᵀ(Aq)) should equal ‖Aq‖², which is summed in float64.
    slips = np.append(
        state.slips, np.zeros(width) if lengths is None else np.abs(overlap[-width:].diagonal() - lengths)
    )
    leading = mixing[-width:, :width]
    gram = image.T @ image
    residuals = np.sqrt(np.abs(np.einsum("ij,ij->j", leading, gram @ leading))) * unit

    exhausted = len(values) == operator.size
    count = target.count(values, operator.total) or (len(values) if exhausted else None)
    if count is not None and (count + _LEAST_SPARE <= width or exhausted or not isinstance(target.n_components, float)):
        residuals = np.zeros(count) if exhausted else residuals
        leaders, seen = values[: len(residuals)], rounding + _SLIP_SAFETY * slips @ mixing**2
        errors, settled, floor = _errors(operator, target, leaders, residuals, seen, count)
        settled &= is_proof or state.steps + 1 >= _FLAT_STEPS or not _is_flat(leaders, residuals, count, floor)
        if settled or exhausted or state.steps + 1 >= (_PROOF_STEPS if is_proof else MOST_STEPS):
            rank = int((values > floor).sum())
            # One step of the power method is free. It also clears the start's trace from masked entries.
            power = mixing[-width:, :count] * unit / np.where(values > floor, values, np.inf)[:count]
            vectors = device.get(combine((*basis, image), np.vstack([mixing[:, :count], power]), device))
            found = values[:count].copy()
            errors += _outliers_error(found, vectors, peak, operator.dtype)
            spectrum = Spectrum(found, vectors, relative(errors, found), relative(residuals[:count], found), rank)
            return state._replace(basis=(), block=np.zeros(0), spectrum=spectrum)
    elif state.steps and _wants_more_modes(values, residuals, target, operator.total, width):
        if width >= cost.kernel.width:
            raise ResourceError(
                f"{target.n_components:.1%} of the variance takes more than {width - _LEAST_SPARE} modes, which is "
                "all that krylov can hold here. Ask for less, give a count, or raise memory_limit."
            )
        width = min(2 * width, cost.kernel.width)

    following = _next_block(image, gram, basis, min(width, operator.size - len(values)), scale / unit, random, device)
    coupling = np.zeros((following.shape[1], len(values)))
    coupling[:, -block.shape[1] :] = following.T @ image * unit
    del image
    if len(values) + following.shape[1] > cost.basis:
        keep = min(len(values), max(width, cost.basis // 2))
        basis = (combine(basis, mixing[:, :keep], device),)
        projected, coupling = np.diag(values[:keep]), coupling @ mixing[:, :keep]
        slips = slips @ mixing[:, :keep] ** 2
    return Lanczos(basis, projected, following, coupling, rounding[:width], slips, state.steps + 1, peak)


def _errors(
    operator: Operator, target: Target, values: Array, residuals: Array, rounding: Array, count: int
) -> tuple[Array, bool, float]:
    """Each wanted value's error, whether more steps could still help, and the floor of the numerical rank.

    A Ritz value is within residual² / gap of an eigenvalue, where the gap is to the spectrum that the basis
    has not caught. The block's last Ritz value, plus its residual, stands for the top of that spectrum.
    """
    gaps = np.maximum(values - (values[-1] + residuals[-1]), np.finfo(float).tiny)
    highest = values + residuals * (np.minimum(2 * residuals, gaps) / gaps)
    truncation = (np.maximum.accumulate(highest[::-1])[::-1] - values)[:count]  # a later one may yet overtake it
    roundoff = np.finfo(operator.dtype).eps / 2
    solving = (8 + np.sqrt(len(rounding))) * UNIT_ROUNDOFF * values[0] + operator.noise
    # What is measured of the error along v may be small by chance.
    unseen = roundoff * (
        6 * np.abs(values[:count]) + 2 * np.sqrt(np.abs(values[:count]) / operator.n_samples) * np.sqrt(values[0])
    )
    noise = rounding[:count] + unseen + solving
    errors = truncation + noise
    settled = (errors <= target.tolerance * values[:count]) | (truncation <= noise / 4)
    return errors, bool(settled.all()), float(4 * (solving + 8 * roundoff * values[0]))


def _outliers_error(values: Array, vectors: Array, peak: float, dtype: np.dtype[Any]) -> Array:
    """Once a sum holds an outlier, the small terms that follow are all rounded the same way. No asymmetry shows that.

    It averages out over the rows of A that a mode spans, and over its columns.
    """
    shares = vectors**2
    spread = np.sqrt(np.einsum("ij,ij->j", shares, shares)) / shares.sum(axis=0)
    in_one_row = np.sqrt(np.abs(values)) * np.sqrt(np.minimum(np.abs(values), peak))
    return np.asarray(_LIKE_ROUNDINGS * np.finfo(dtype).eps / 2 * in_one_row * spread)


def _is_flat(values: Array, residuals: Array, count: int, floor: float) -> bool:
    """In a flat spectrum any vector has a small residual. It takes some steps for a mode just above it to show."""
    last = min(count, len(values)) - 1
    return bool(values[last] > floor and values[last] - values[-1] < 2 * residuals[last] + residuals[-1])


def _wants_more_modes(values: Array, residuals: Array, target: Target, total: float, width: int) -> bool:
    """Whether even the upper bounds of the block's Ritz values fall short of the fraction."""
    usable = max(width - _LEAST_SPARE, DEFAULT_MODES)
    return target.count((values[:width] + residuals)[:usable], total) is None


def _next_block(
    image: Tall, gram: Array, basis: Basis, width: int, scale: float, random: np.random.Generator, device: Device
) -> Tall:
    """Orthonormal columns that span the image and avoid the basis.

    Noise at the level of rounding stands in for the directions that a converged or widened block lacks.
    """
    (size, given), columns = image.shape, image
    if width != given or np.linalg.eigvalsh(gram)[0] < _CLEAR_OF_ROUNDING * scale**2:
        columns = device.put(random.uniform(-1, 1, (size, width)) * (8 * UNIT_ROUNDOFF * scale / np.sqrt(size)))
        if width < given:  # these are the last directions there are, so any will do
            remove_span(columns, basis, device, most_cancelled=0)
        else:
            device.add_product(columns, image, np.eye(given, width))
    columns = orthonormal(columns, device)
    remove_span(columns, basis, device, most_cancelled=0.5 / np.sqrt(width))  # so no mix of them was half within it
    return orthonormal(columns, device)


SOLVER = Solver(costs, solve)
