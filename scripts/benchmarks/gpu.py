"""`device: cuda` beside this package on all cores, and beside torch.pca_lowrank. It needs CuPy and PyTorch.

Each contestant runs several times in a process of its own, so only its first time includes starting CUDA.
"""

import itertools
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import zarr

from benchmarks import contestants
from benchmarks.child import peak_bytes
from benchmarks.contestants import MODES, Timed
from pipeline import fit

_GENOTYPES = {"scale": "binomial", "missing": "mean"}
WORKS: dict[str, dict[str, Any]] = {
    "biobank.bed": _GENOTYPES,
    "biobank-large.bed": _GENOTYPES,
    "square.zarr": {},
    "tall.zarr": {"scores": False},
    "taller.zarr": {"scores": False},
    "field.zarr": {},
}
_IN_MEMORY = ("square.zarr", "tall.zarr", "field.zarr")
_LONGEST_TRY = 3.0  # seconds


def _array(path: Path) -> np.ndarray:
    array = zarr.open_array(path)
    return array[...].reshape(array.shape[0], -1)


def _error(variances: Any, path: Path) -> float:
    return float(np.abs(np.divide(variances, json.loads(Path(f"{path}.json").read_text())) - 1).max())


def ours(path: Path, out: Path, device: str, from_array: bool = False) -> Timed:
    data, settings = _array(path) if from_array else path, {"n_components": MODES, "device": device, **WORKS[path.name]}

    def run() -> dict[str, Any]:
        dataset = fit(data, output=None if from_array else Path(tempfile.mkdtemp(dir=out), "r"), **settings).dataset
        return {"variances": dataset.explained_variance.values, "note": f"`{dataset.solver}`, {dataset.precision}"}

    return run


def transfer(path: Path, out: Path) -> Timed:
    """Only sending as many bytes from pinned memory."""
    import cupy
    import cupyx

    piece = cupyx.zeros_pinned(zarr.open_array(path).nbytes // 100, np.uint8)
    target = cupy.empty(len(piece), np.uint8)

    def run() -> dict[str, Any]:
        for _ in range(100):
            target.set(piece)
        cupy.cuda.Device().synchronize()
        return {}

    return run


def lowrank(path: Path, out: Path) -> Timed:
    """From an array on the host to arrays there, with the quickest settings that reach 1e-6."""
    import torch

    values = torch.from_numpy(_array(path))

    def on_card() -> torch.Tensor:
        matrix = values.cuda()
        return matrix[:, ~matrix[0].isnan()] if path.stem == "field" else matrix

    def run(dtype: torch.dtype, columns: int, steps: int, sent: torch.Tensor | None = None) -> dict[str, Any]:
        start, matrix = time.perf_counter(), on_card() if sent is None else sent
        torch.manual_seed(0)
        left, singular, right = torch.pca_lowrank(matrix.to(dtype), columns, niter=steps)
        scores = (left[:, :MODES] * singular[:MODES]).cpu() if WORKS[path.name].get("scores", True) else None
        variances = (singular[:MODES].double() ** 2 / (len(matrix) - 1)).cpu().numpy()
        return {"variances": variances, "arrays": (scores, right[:, :MODES].cpu()), "time": time.perf_counter() - start}

    sent, best, quickest = on_card(), None, _LONGEST_TRY
    for dtype, columns in itertools.product((torch.float64, torch.float32), (256, 128, 64, 40)):
        run(dtype, columns, 0, sent)  # loads its kernels
        for steps in (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96):
            if (facts := run(dtype, columns, steps, sent))["time"] > quickest:
                break
            if _error(facts["variances"], path) <= 1e-6:
                best, quickest = partial(run, dtype, columns, steps), facts["time"]
                break
    assert best, "no setting reaches 1e-6"
    note = "{}, q={}, niter={}; {:.2f} s once the array is on the card".format(*best.args, quickest)
    return lambda: best() | {"note": note}


CONTESTANTS: dict[str, tuple[Callable[[Path, Path], Timed], tuple[str, ...]]] = {
    "cpu": (partial(ours, device="cpu"), tuple(WORKS)),
    "cuda": (partial(ours, device="cuda"), tuple(WORKS)),
    "decoding": (contestants.decoding, (*_IN_MEMORY, "taller.zarr")),
    "transfer": (transfer, (*_IN_MEMORY, "taller.zarr")),
    "cuda-from-array": (partial(ours, device="cuda", from_array=True), _IN_MEMORY),
    "torch-from-array": (lowrank, _IN_MEMORY),
}


def _row(name: str, path: Path, repeats: int, seconds: float) -> str:
    with tempfile.TemporaryDirectory(dir=path.parent) as out:
        run, times = CONTESTANTS[name][0](path, Path(out)), []
        while len(times) <= repeats and sum(times[1:]) < seconds:
            start = time.perf_counter()
            facts = run()
            times.append(time.perf_counter() - start)
    first, *later = times
    cells = [path.stem, name, f"{first:.2f}", f"{statistics.median(later):.2f} ({min(later):.2f}–{max(later):.2f})"]
    cells += [f"{peak_bytes() / 1e6:,.0f}", f"{_error(facts['variances'], path):.0e}" if facts else ""]
    return f"| {' | '.join(cells)} | {facts.get('note', '')} |"


def _prepare(paths: list[Path]) -> None:
    from benchmarks import gpu_stores

    for path in paths:
        gpu_stores.prepare(path)


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process. This one never starts CUDA, so it can be forked."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


@click.command(help=f"Run WORKS (default: all): {', '.join(WORKS)}.")
@click.argument("works", nargs=-1, type=click.Choice(list(WORKS)), metavar="[WORKS]...")
@click.option("--folder", type=Path, default="data/benchmark-gpu", show_default=True, help="For 11 GB of stores.")
@click.option("--only", multiple=True, type=click.Choice(list(CONTESTANTS)), help="Only this contestant; may repeat.")
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True, help="Runs after the first.")
@click.option("--seconds", type=click.FloatRange(0.1), default=10.0, show_default=True, help="When they stop early.")
def main(works: tuple[str, ...], folder: Path, only: tuple[str, ...], repeats: int, seconds: float) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _apart(_prepare, paths := [folder.absolute() / each for each in works or WORKS])
    click.echo("| work | | first run, s | later runs, s | peak MB | error | |\n|---|---|--:|--:|--:|--:|---|")
    for path in paths:
        for name in only or CONTESTANTS:
            if path.name in CONTESTANTS[name][1]:
                click.echo(_apart(_row, name, path, repeats, seconds))


if __name__ == "__main__":
    main()
