"""What is timed. Each contestant does its imports and set-up, and returns the function to time.

That function returns facts for the table, among them `variances`, the leading eigenvalues.
"""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
import zarr

MODES = 20
Timed = Callable[[], dict[str, Any]]
CORES = len(os.sched_getaffinity(0))


def _labelled(path: Path) -> xr.DataArray:
    if isinstance(zarr.open(path, mode="r"), zarr.Array):
        array = da.from_zarr(path)
        return xr.DataArray(array, {"time": np.arange(array.shape[0]), "x": np.arange(array.shape[1])}, name="data")
    return next(iter(xr.open_zarr(path, consolidated=False).data_vars.values()))


def _matrix(path: Path) -> da.Array:
    """As a peer's user would prepare it: flat, without land, and with genotypes scaled."""
    array = _labelled(path).data
    if array.ndim > 2:
        array = array.reshape(len(array), -1)
        return array[:, ~np.isnan(array[0].compute())]
    if array.dtype == np.int8:
        mean = array.mean(axis=0, dtype=np.float32).compute()
        return array / np.sqrt(mean * (1 - mean / 2))
    return array


def _one_blas_thread() -> None:
    """Dask's threads already fill the cores, and peers are slower without this."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)


def reading(path: Path, out: Path) -> Timed:
    def run() -> dict[str, Any]:
        array = _labelled(path).data
        array.map_blocks(lambda block: np.zeros((1,) * block.ndim), chunks=(1,) * array.ndim, dtype=float).compute()
        return {}

    return run


def decoding(path: Path, out: Path) -> Timed:
    """This package's own reader, with no arithmetic."""
    from pipeline.runtime.jobs import LARGEST_BLOCK, Job, Part, Scan
    from pipeline.runtime.threads import ThreadRuntime
    from pipeline.sources import open_source
    from pipeline.sources.source import Request

    class Read(Job[None]):
        def fold(self, reads: Any) -> None:
            for _ in reads:
                pass

        def merge(self, first: None, second: None) -> None:
            pass

    def run() -> dict[str, Any]:
        job, (field,) = Read(), open_source(path, Request()).fields.values()
        job.scan = Scan((Part(field, field.chunks.coalesced(LARGEST_BLOCK / field.cell_bytes)),))
        ThreadRuntime(None).run(job, "", "")
        return {}

    return run


def arithmetic(path: Path, out: Path, flops: float, dtype: str = "float32") -> Timed:
    """The time that this many flops take at the best rate of a large product on all cores."""
    square = np.ones((3000, 3000), dtype)

    def once() -> float:
        start = time.perf_counter()
        square @ square
        return time.perf_counter() - start

    return lambda: {"seconds": flops * min(once() for _ in range(4)) / (2 * 3000**3)}


def ours(path: Path, out: Path, written: bool = True, **settings: Any) -> Timed:
    """Through the public interface alone, so that it runs at any revision."""
    from pipeline import fit, plan

    settings = {"n_components": MODES, "output": out / "result" if written else None, **settings}

    def run() -> dict[str, Any]:
        start = time.perf_counter()
        dataset = fit(path, **settings).dataset
        seconds = time.perf_counter() - start
        planned = plan(path, **settings)
        return {
            "seconds": seconds,
            "variances": dataset.explained_variance.values,
            "reads": dataset.passes,
            "code": str(Path(sys.modules["pipeline"].__file__).parent),  # logged, to show which revision ran
            "planned_bytes": planned.peak_memory_bytes,
            "note": f"{dataset.solver}, {dataset.precision}"
            + f"; {dataset.scratch_passes} reads of a restaged copy" * planned.restaged,
        }

    return run


def ours_without_checkpoints(path: Path, out: Path) -> Timed:
    """No setting turns them off, so the input is made to look as if it had no fingerprint."""
    from pipeline.store.workspace import Workspace

    begin = Workspace.begin
    Workspace.begin = lambda workspace, fingerprint, *work: begin(workspace, None, *work)
    return ours(path, out)


def ours_on_workers(path: Path, out: Path, workers: int, **settings: Any) -> Timed:
    """On a scheduler in its own process, so that the bytes through this one are the client's alone."""
    import distributed
    from tornado.iostream import IOStream

    command, file = [sys.executable, "-m", "dask"], str(out / "scheduler.json")
    where = ["--scheduler-file", file, "--host", "127.0.0.1", "--no-dashboard"]
    local = ["--dashboard-address", "127.0.0.1:0"]
    subprocess.Popen([*command, "scheduler", *where, *local, "--port", "0"])
    for _ in range(workers):
        subprocess.Popen([*command, "worker", *where, *local, "--nthreads", "1", "--memory-limit", "3GB"])
    client = distributed.Client(scheduler_file=file)
    client.wait_for_workers(workers)
    for run_there in (client.run, client.run_on_scheduler):  # the scheduler imports it to read the first graph
        run_there(lambda: __import__("pipeline.api") and None)
    fit, moved = ours(path, out, **settings), [0]

    def counting(method: Any) -> Any:
        def counted(*arguments: Any) -> Any:
            moved[0] += (count := method(*arguments)) or 0
            return count

        return counted

    IOStream.read_from_fd, IOStream.write_to_fd = counting(IOStream.read_from_fd), counting(IOStream.write_to_fd)
    return lambda: fit() | {"note": f"{moved[0] / 1e6:.1f} MB through the client", "client": str(client.id)}


def whole_process(path: Path, out: Path, fit: bool) -> Timed:
    arguments = ["-m", "pipeline", "fit", path, out / "result", "--weights", "coslat", "--n-components", str(MODES)]
    command = [sys.executable, *(arguments if fit else ["-c", "import xarray, dask.array, zarr"])]

    def run() -> dict[str, Any]:
        subprocess.run(command, check=True)
        return {"reads": None, "peak_bytes": None}  # this process's own would be counted too

    return run


def _finish(pca: Any, scores: Any, out: Path) -> dict[str, Any]:
    if scores is not None:
        da.to_zarr(da.asarray(scores).rechunk((32_768, -1)), out / "scores")
    return {"variances": np.asarray(pca.explained_variance_)}


def dask_ml(path: Path, out: Path, scores: bool = False, incremental: bool = False, **options: Any) -> Timed:
    from dask_ml.decomposition import PCA, IncrementalPCA

    _one_blas_thread()

    def run() -> dict[str, Any]:
        pca, matrix = (IncrementalPCA if incremental else PCA)(MODES, random_state=0, **options), _matrix(path)
        pca.power_iteration_normalizer = "auto"  # dask-ml lacks it, and scikit-learn's checks in transform read it
        pca.fit(matrix)
        return _finish(pca, pca.transform(matrix) if scores else None, out)

    return run


def dask_cov(path: Path, out: Path, scores: bool = False) -> Timed:
    _one_blas_thread()

    def run() -> dict[str, Any]:
        matrix = _matrix(path)
        covariance, mean = dask.compute(da.cov(matrix, rowvar=False), matrix.mean(axis=0))
        values, vectors = np.linalg.eigh(covariance)
        if scores:
            da.to_zarr((matrix - mean) @ vectors[:, -MODES:].astype(matrix.dtype), out / "scores")
        return {"variances": values[::-1][:MODES]}

    return run


def scikit_learn(path: Path, out: Path, scores: bool = False, dtype: str = "float32", **options: Any) -> Timed:
    from sklearn.decomposition import PCA

    if path.suffix == ".h5ad":
        import anndata

    def run() -> dict[str, Any]:
        matrix = anndata.read_h5ad(path).X if path.suffix == ".h5ad" else zarr.open_array(path)[:]
        pca, matrix = PCA(MODES, random_state=0, **options), matrix.astype(dtype, copy=False)
        return _finish(pca, pca.fit_transform(matrix) if scores else pca.fit(matrix) and None, out)

    return run


def xeofs(path: Path, out: Path, scores: bool = False, coslat: bool = False, power: int | None = None) -> Timed:
    from xeofs.single import EOF

    _one_blas_thread()

    def run() -> dict[str, Any]:
        options = {} if power is None else {"n_power_iter": power}
        field = _labelled(path)
        model = EOF(MODES, use_coslat=coslat, random_state=0, solver_kwargs=options)
        model.fit(field.load() if field.nbytes < 1e8 else field, "time")
        if scores:
            da.to_zarr(da.asarray(model.scores().data).rechunk(-1), out / "scores")
        return {"variances": model.explained_variance().values}

    return run


def eofs(path: Path, out: Path, coslat: bool = False) -> Timed:
    from eofs.xarray import Eof

    def run() -> dict[str, Any]:
        field = _labelled(path).load()
        solver = Eof(field, np.sqrt(np.cos(np.deg2rad(field.latitude.values)))[:, None] if coslat else None)
        solver.pcs(npcs=MODES), solver.eofs(neofs=MODES)
        return {"variances": solver.eigenvalues(MODES).values}

    return run


def scanpy(path: Path, out: Path) -> Timed:
    import anndata
    import h5py
    import scanpy

    _one_blas_thread()

    def run() -> dict[str, Any]:
        with h5py.File(path) as file:
            cells = anndata.AnnData(anndata.experimental.read_elem_lazy(file["X"], chunks=(20_000, -1)))
            scanpy.pp.pca(cells, MODES, svd_solver="covariance_eigh")
            da.to_zarr(cells.obsm["X_pca"], out / "scores")
        return {"variances": cells.uns["pca"]["variance"]}

    return run


def _cohort(path: Path, out: Path) -> None:
    """What a study has beside its .pgen: regions to leave out, populations, and a tenth of its people to project."""
    people = [line.split()[:2] for line in path.with_suffix(".fam").read_text().splitlines()]
    (out / "regions.txt").write_text("1 25000000 33500000 MHC\n")
    (out / "related.txt").write_text("".join(f"{family} {name}\n" for family, name in people[::10]))
    rows = (f"{name} group{number % 24}\n" for number, (_, name) in enumerate(people))
    (out / "populations.txt").write_text("IID population\n" + "".join(rows))
    stem = path.with_suffix("")
    for options in ("--make-pgen --out all", "--keep related.txt --make-bed --out related"):
        subprocess.run(["plink2", "--bfile", stem, "--memory", "1000", *options.split()], cwd=out, check=True)


def _timed_commands(commands: list[list[str]], out: Path) -> Timed:
    def run() -> dict[str, Any]:
        seconds, peaks = [], []
        for command in commands:
            start, child = time.perf_counter(), subprocess.Popen(command, cwd=out)
            _, status, usage = os.wait4(child.pid, 0)
            assert status == 0, f"{command} failed"
            seconds.append(f"{time.perf_counter() - start:.3g}")
            peaks.append(f"{usage.ru_maxrss * 1.024e-3:.0f}")
        return {"reads": None, "peak_bytes": None, "note": f"{' + '.join(seconds)} s; {', '.join(peaks)} MB"}

    return run


def ours_on_cohort(path: Path, out: Path) -> Timed:
    _cohort(path, out)
    lines = (
        f"fit all.pgen ancestry.zarr --n-components {MODES} --scale binomial --missing mean --min-maf 0.01"
        " --max-missing 0.02 --exclude '{regions: regions.txt, sample: {file: related.txt}}'"
        " --prune '{window: 200kb, r2: 0.2}' --labels populations.txt --memory-limit 1GB",
        "transform ancestry.zarr related.bed related.eigenvec --missing project --correct-shrinkage --memory-limit 1GB",
        "export ancestry.zarr ancestry.eigenvec",
    )
    return _timed_commands([[sys.executable, "-m", "pipeline", *shlex.split(line)] for line in lines], out)


def plink2_on_cohort(path: Path, out: Path) -> Timed:
    _cohort(path, out)
    lines = (
        "--pfile all --remove related.txt --exclude range regions.txt --maf 0.01 --geno 0.02"
        " --indep-pairwise 200kb 0.2",
        f"--pfile all --remove related.txt --extract plink2.prune.in --freq counts --pca {MODES} approx allele-wts",
        "--bfile related --read-freq plink2.acount --score plink2.eigenvec.allele 2 5 header-read no-mean-imputation"
        f" variance-standardize --score-col-nums 6-{5 + MODES}",
    )
    limits = ["--threads", str(CORES), "--memory", "6000"]
    return _timed_commands([["plink2", *line.split(), *limits] for line in lines], out)


def plink2(path: Path, out: Path, approximate: bool = False) -> Timed:
    samples, variants = (len(path.with_suffix(ending).read_text().splitlines()) for ending in (".fam", ".bim"))

    def run() -> dict[str, Any]:
        command = ["plink2", "--bfile", path.with_suffix(""), "--pca", str(MODES), *["approx"] * approximate]
        options = ["allele-wts", "--threads", str(CORES), "--memory", "6000", "--out", out / "plink"]
        subprocess.run([*command, *options], check=True)
        return {"variances": np.loadtxt(out / "plink.eigenval") * variants / (samples - 1), "reads": None}

    return run
