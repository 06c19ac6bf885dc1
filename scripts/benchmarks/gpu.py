"""`device: cuda` beside this package on all cores, and beside torch.pca_lowrank. It needs CuPy and PyTorch.

    PYTHONPATH=scripts python -m benchmarks.gpu FOLDER [biobank square tall field] [cpu cuda read ...]

The inputs are made on the GPU, in FOLDER. Each contestant runs several times in one fresh process, so its first time
includes starting CUDA and the others do not.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from benchmarks.child import peak_bytes

MODES = 20
SAMPLES, VARIANTS = 50_000, 200_000
SHAPES = {  # with their chunks
    "square": ((24_000, 20_000), (800, 20_000)),
    "tall": ((4_000_000, 512), (32_768, 512)),
    "field": ((2000, 360, 720), (2000, 6, 720)),
}
SETTINGS: dict[str, dict[str, Any]] = {"biobank": {"scale": "binomial", "missing": "mean"}, "tall": {"scores": False}}
WORKS = ("biobank", *SHAPES)
RUNS = {"cpu": 3, "cuda": 4, "cuda-array": 4, "read": 4, "transfer": 3, "torch": 3, "torch-tuned": 3, "reference": 1}
Run = Callable[[], Any]  # gives the variances, if it finds any


def path_of(folder: Path, work: str) -> Path:
    return folder / ("biobank.bed" if work == "biobank" else f"{work}.zarr")


def make_store(path: Path) -> None:
    """Mean 280, 100 directions of variance 512 · i^-1.4, and noise of standard deviation 0.5."""
    import torch

    torch.manual_seed(0)
    shape, chunks = SHAPES[path.stem]
    rows, columns = shape[0], int(np.prod(shape[1:]))
    spreads = (512 * torch.arange(1, 101, device="cuda") ** -1.4).sqrt()
    directions = torch.linalg.qr(torch.randn(columns, 100, device="cuda"))[0] * spreads
    values = torch.randn(rows, 100, device="cuda") @ directions.T
    values += torch.randn(rows, columns, device="cuda").mul_(0.5).add_(280)
    if path.stem == "field":
        values[:, torch.arange(columns, device="cuda") // 72 % 10 < 3] = np.nan  # land
    zarr.create_array(path, data=values.cpu().numpy().reshape(shape), chunks=chunks)


def make_bed(path: Path) -> None:
    """Allele frequencies that vary smoothly over a map, with 1% of the calls missing."""
    import torch

    torch.manual_seed(0)
    rand, randn = (lambda *shape, draw=draw: draw(*shape, device="cuda") for draw in (torch.rand, torch.randn))
    shapes = torch.cos(rand(SAMPLES, 2) @ (3 * randn(2, 40)) + 6.28 * rand(40))
    with path.open("wb") as file:
        file.write(b"\x6c\x1b\x01")
        for _ in range(VARIANTS // 5000):
            frequency = (0.1 + 0.8 * rand(5000, 1) + 0.012 * randn(5000, 40) @ shapes.T).clip(0.02, 0.98)
            others = sum((rand(5000, SAMPLES) > frequency).byte() for _ in range(2))
            codes = torch.where(rand(5000, SAMPLES) < 0.01, 1, others + (others > 0))
            file.write(sum(codes[:, i::4] << 2 * i for i in range(4)).cpu().numpy().tobytes())
    path.with_suffix(".bim").write_text("".join(f"1 v{i} 0 {i + 1} A C\n" for i in range(VARIANTS)))
    path.with_suffix(".fam").write_text("".join(f"f s{i} 0 0 0 0\n" for i in range(SAMPLES)))


def in_memory(path: Path) -> np.ndarray:
    array = zarr.open_array(path)
    return array[...].reshape(array.shape[0], -1)


def fit(path: Path, device: str, from_array: bool = False) -> Run:
    """`from_array` starts from the host's memory, as torch does."""
    import pipeline

    run, settings, data = pipeline.fit, SETTINGS.get(path.stem, {}), in_memory(path) if from_array else path
    return lambda: run(data, n_components=MODES, device=device, **settings).dataset.explained_variance.values


def read(path: Path) -> Run:
    """Only decoding the store, on all cores."""
    from pipeline.runtime.jobs import Gathering, Part, Scan
    from pipeline.runtime.threads import ThreadRuntime
    from pipeline.settings import parse
    from pipeline.sources import open_input

    class Reading(Gathering):
        def each(self, blocks: Any) -> tuple[()]:
            return ()

    job = Reading()
    job.scan = Scan(tuple(Part(each, each.chunks) for each in open_input(parse({"input": path})).fields.values()))
    return lambda: ThreadRuntime(None).run(job, "Reading", "read") or None


def transfer(path: Path) -> Run:
    """Only sending as many bytes from pinned memory."""
    import torch

    piece = torch.empty(zarr.open_array(path).nbytes // 100, dtype=torch.uint8, pin_memory=True)
    target = piece.cuda()
    return lambda: [target.copy_(piece) for _ in range(100)] and None


def lowrank(path: Path, **options: int) -> Run:
    """From an array in the host's memory, so without reading the store."""
    import torch

    values = torch.from_numpy(in_memory(path))

    def run() -> Any:
        matrix = values.cuda()
        matrix = matrix[:, ~matrix[0].isnan()] if path.stem == "field" else matrix
        return (torch.pca_lowrank(matrix, **options)[1][:MODES].double() ** 2 / (len(matrix) - 1)).cpu().numpy()

    return run


def reference(path: Path) -> Run:
    """Subspace iteration in float64, far beyond convergence."""
    import torch

    matrix = torch.from_numpy(in_memory(path)).cuda()
    matrix = matrix[:, ~matrix[0].isnan()].double()
    matrix -= matrix.mean(0)
    matrix = matrix if len(matrix) > matrix.shape[1] else matrix.T
    scatter, basis = matrix.T @ matrix, torch.randn(matrix.shape[1], 256, dtype=torch.double, device="cuda")
    for _ in range(300):
        basis = torch.linalg.qr(scatter @ basis)[0]
    values = torch.linalg.eigvalsh(basis.T @ scatter @ basis).flip(0)[:MODES]
    return lambda: values.cpu().numpy() / (SHAPES[path.stem][0][0] - 1)


def contest(name: str, path: Path) -> None:
    """In the fresh process. Prints its facts as JSON."""
    if name == "make":
        (make_bed if path.suffix == ".bed" else make_store)(path)
        return
    makers: dict[str, Callable[[Path], Run]] = {
        "cpu": lambda path: fit(path, "cpu"),
        "cuda": lambda path: fit(path, "cuda"),
        "cuda-array": lambda path: fit(path, "cuda", from_array=True),
        "torch": lambda path: lowrank(path, q=MODES + 10),
        "torch-tuned": lambda path: lowrank(path, q=96, niter=8),
        **{each.__name__: each for each in (read, transfer, reference)},
    }
    run, seconds = makers[name](path), []
    while len(seconds) < RUNS[name] and sum(seconds) < 30:
        start = time.perf_counter()
        values = run()
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": seconds, "values": None if values is None else list(values), "peak": peak_bytes()}))


def main(folder: Path, chosen: list[str]) -> None:
    """`chosen` names works and contestants. Where it names none of a kind, all run."""
    if unknown := set(chosen) - {*WORKS, *RUNS}:
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from: {', '.join([*WORKS, *RUNS])}.")
    works = [each for each in chosen if each in WORKS] or WORKS
    names = [each for each in RUNS if each in chosen] or RUNS

    def child(name: str, path: Path) -> bytes:
        return subprocess.check_output([sys.executable, "-m", "benchmarks.gpu", "--run", name, path])

    folder.mkdir(parents=True, exist_ok=True)
    print("| work | contestant | first run, s | later runs, s | peak MB | error |\n|---|---|--:|--:|--:|--:|")
    for work in works:
        if not (path := path_of(folder, work)).exists():
            child("make", path)
        # For the genotypes, the reference is this package on the CPU.
        truth = None if work == "biobank" else json.loads(child("reference", path))["values"]
        able = {"cpu", "cuda"} if work == "biobank" else RUNS.keys() - {"reference"}
        for name in (each for each in names if each in able):
            facts = json.loads(child(name, path))
            (first, *later), values = facts["seconds"], facts["values"]
            error = f"{np.abs(np.divide(values, truth) - 1).max():.0e}" if values and truth else ""
            truth = truth or values
            again = f"{statistics.median(later):.2f}" if later else ""
            print(f"| {work} | {name} | {first:.2f} | {again} | {facts['peak'] / 1e6:,.0f} | {error} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--run":
        contest(sys.argv[2], Path(sys.argv[3]))
    else:
        main(Path(sys.argv[1]), sys.argv[2:])
