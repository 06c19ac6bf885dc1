"""The inputs of `gpu`. They are like those of `stores`, but drawn on the GPU, with references from float64 PyTorch."""

import json
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import zarr

from benchmarks.contestants import MODES

_SHAPES = {  # with their chunks
    "tall": ((1_000_000, 512), (32_768, 512)),
    "taller": ((300 * 32_768, 512), (32_768, 512)),
    "field": ((2000, 360, 720), (48, 360, 720)),
    "square": ((24_000, 20_000), (800, 20_000)),
}
_COHORTS = {"biobank": (20_000, 100_000), "biobank-large": (100_000, 200_000)}


def _leading(apply: Callable[[torch.Tensor], torch.Tensor], size: int) -> torch.Tensor:
    """By block Krylov, until the eigenvalues stand still."""
    block, basis, images = torch.randn(size, 64).double(), torch.zeros(size, 0).double(), []
    before, values = torch.zeros(MODES).double(), torch.ones(MODES).double()
    while basis.shape[1] < size and not torch.allclose(before, values, rtol=1e-10):
        basis = torch.hstack([basis, torch.linalg.qr(torch.hstack([basis, block]))[0][:, -64:]])
        images.append(block := apply(basis[:, -64:]))
        before, values = values, torch.linalg.eigvalsh(basis.T @ torch.hstack(images)).flip(0)[:MODES]
    return values


def _store(path: Path) -> torch.Tensor:
    """Mean 280, 100 directions of variance 512 · i^-1.4, and noise of standard deviation 0.5."""
    (samples, *grid), chunks = _SHAPES[path.stem]
    copies = 10 if path.stem == "taller" else 1  # as links, so that the store sits in the page cache
    rows, columns = samples // copies, int(np.prod(grid))
    directions = torch.linalg.qr(torch.randn(columns, 100))[0] * (512 * torch.arange(1, 101) ** -1.4).sqrt()
    values = torch.randn(rows, 100) @ directions.T + 0.5 * torch.randn(rows, columns) + 280
    if path.stem == "field":
        lat, lon = torch.deg2rad(torch.arange(360) / 2 - 89.75), torch.deg2rad(torch.arange(720) / 2)
        values[:, (torch.sin(3 * lon) * torch.cos(2.5 * lat)[:, None] > 0.29).ravel()] = np.nan
    array = zarr.create_array(path, shape=(samples, *grid), chunks=chunks, dtype="f4", overwrite=True)
    array[:rows] = values.cpu().numpy().reshape(rows, *grid)
    for number in range(array.nchunks // copies, array.nchunks):
        (path / f"c/{number}").mkdir()
        os.link(path / f"c/{number % (array.nchunks // copies)}/0", path / f"c/{number}/0")
    matrix = values[:, ~values[0].isnan()].double()
    matrix -= matrix.mean(0)
    matrix = matrix if len(matrix) > matrix.shape[1] else matrix.T
    return _leading(lambda block: matrix.T @ (matrix @ block), matrix.shape[1]) * copies / (samples - 1)


def _cohort(path: Path) -> torch.Tensor:
    """People of mixed descent from 24 populations. One call in 200 is missing."""
    people, variants = _COHORTS[path.stem]
    descent = torch.tensor(np.random.default_rng(0).dirichlet(np.full(24, 0.05), people).T).float()
    slabs = []
    with path.open("wb") as bed:
        bed.write(b"\x6c\x1b\x01")
        for _ in range(variants // 2000):
            ancestral, drift = 0.05 + 0.45 * torch.rand(2000, 1), 0.2 * torch.arange(1, 25) ** -0.4
            frequencies = ancestral + (ancestral * (1 - ancestral)).sqrt() * drift * torch.randn(2000, 24)
            chance = frequencies.clip(0.002, 0.998) @ descent
            calls = sum((torch.rand_like(chance) < chance).byte() for _ in range(2))
            missing = torch.rand_like(chance) < 0.005
            codes = torch.where(missing, 1, 3 - calls - (calls == 2).byte())
            bed.write(sum(codes[:, place::4] << 2 * place for place in range(4)).cpu().numpy().data)
            mean = (calls * ~missing).sum(1, keepdim=True).double() / (~missing).sum(1, keepdim=True)
            values = (torch.tensor([2, 0, 1, 0]) - mean) * torch.tensor([1, 0, 1, 1]) / (mean * (1 - mean / 2)).sqrt()
            slabs.append((values, codes))
    path.with_suffix(".fam").write_text("".join(f"family{i} person{i} 0 0 0 -9\n" for i in range(people)))
    path.with_suffix(".bim").write_text("".join(f"1 rs{i} 0 {1000 * i + 1} A G\n" for i in range(variants)))

    def apply(block: torch.Tensor) -> torch.Tensor:
        return sum(slab.T @ (slab @ block) for slab in (values.gather(1, codes.long()) for values, codes in slabs))

    return _leading(apply, people) / (people - 1)


def prepare(path: Path) -> None:
    """The reference is written last, so it also says that the store is whole."""
    if not (known := Path(f"{path}.json")).exists():
        torch.manual_seed(0)
        with torch.device("cuda"):
            known.write_text(json.dumps((_cohort if path.suffix == ".bed" else _store)(path).tolist()))
        torch.cuda.empty_cache()
