"""The moments that an updatable result keeps, and how an update goes on from them."""

import numpy as np
import xarray as xr

from pipeline.core.boxes import Array
from pipeline.core.moments import Census, Mean
from pipeline.core.names import MODE, STATE
from pipeline.kernels.totals import ScatterSum
from pipeline.linalg.tall_passes import TallSum
from pipeline.runtime.datasets import Output
from pipeline.store.result import Result

_COLUMN = "matrix_column"


def variables_of(moments: TallSum) -> dict[str, xr.Variable]:
    total = moments.total
    name, square = ("scatter", total.matrix) if isinstance(total, ScatterSum) else ("triangle", total)
    return {
        f"{STATE}/{name}": xr.Variable(("matrix_row", _COLUMN), square),
        f"{STATE}/mean_parts": xr.Variable(("mean_part", _COLUMN), np.array(moments.mean)),
    }


def moments_of(parent: Result) -> TallSum:
    state = parent.state
    mean = Mean(*state["mean_parts"].to_numpy())
    census = Census(parent.dataset.attrs["n_samples"], mean.samples.astype(np.int64), np.full(len(mean.samples), -1))
    if "triangle" in state:
        return TallSum(census, mean, np.asfortranarray(state["triangle"].to_numpy()))
    return TallSum(census, mean, ScatterSum(state["scatter"].to_numpy(), np.zeros((2, len(mean.samples)))))


def follow(parent: Result, output: Output, components: Array) -> Array:
    """The signs that the components need to agree with their parent's. Writes the angle by which each has moved."""
    blocks = [parent.field("components", variable).read() for variable in parent.variables]
    before = np.nan_to_num(np.hstack([block.reshape(len(block), -1) for block in blocks])).T
    shared = min(before.shape[1], components.shape[1])
    before, now = before[:, :shared], components[:, :shared]
    signs, angles = np.ones(components.shape[1]), np.full(components.shape[1], np.nan)
    signs[:shared] = np.where(np.einsum("ij,ij->j", before, now) < 0, -1, 1)
    angles[:shared] = np.degrees(2 * np.arcsin(np.linalg.norm(now * signs[:shared] - before, axis=0) / 2))
    attrs = {"units": "degree", "long_name": "angle to the same mode before the update"}
    output.put({"mode_shift": xr.Variable(MODE, angles, attrs)})
    return signs
