"""Who runs on what. Each suite is one table, and its first entry is what the times are compared to."""

from typing import Any, NamedTuple


class Entry(NamedTuple):
    label: str
    contestant: str  # a function in `contestants`, or `module.function`
    store: str
    options: dict[str, Any]
    # A peer's option, and its values from cheap to dear. The first that reaches `goal` is the one timed.
    ladder: tuple[str, tuple[int, ...]] | None = None
    goal: float = 1e-3


def entry(label: str, contestant: str, store: str, **options: Any) -> Entry:
    return Entry(label, contestant, store, options)


def tuned(label: str, contestant: str, store: str, option: str, goal: float = 1e-3, **options: Any) -> Entry:
    steps = (2, 4, 8, 16) if goal < 1e-3 else (1, 2, 4, 8, 16)
    return Entry(f"{label}, tuned to {goal:.0e}", contestant, store, options, (option, steps), goal)


def floors(store: str, flops: float) -> list[Entry]:
    return [
        entry("floor: reading, by Dask and Zarr", "reading", store),
        entry("floor: reading, by this package", "decoding", store),
        entry("floor: arithmetic", "arithmetic", store, flops=flops),
    ]


def dask_ml_tuned(store: str, goal: float = 1e-3, **options: Any) -> Entry:
    return tuned("dask-ml", "dask_ml", store, "iterated_power", goal, svd_solver="randomized", **options)


def tall(scores: bool) -> list[Entry]:
    store = "tall.zarr"
    entries = [
        *floors(store, 1e6 * 512 * (512 + 40 * scores)),
        entry("**pca-pipeline**", "ours", store, scores=scores),
        entry("`da.cov`", "dask_cov", store, scores=scores),
        entry("dask-ml, default", "dask_ml", store, scores=scores),
        entry("dask-ml, exact", "dask_ml", store, scores=scores, svd_solver="full"),
        entry("xeofs", "xeofs", store, scores=scores),
        entry("scikit-learn, in memory", "scikit_learn", store, scores=scores),
    ]
    only_once = [
        entry("scikit-learn, in float64", "scikit_learn", store, dtype="float64"),
        dask_ml_tuned(store),
        entry("dask-ml, incremental", "dask_ml", store, incremental=True),
        entry("**pca-pipeline**, `tsqr`", "ours", store, scores=False, solver="tsqr"),
    ]
    return entries if scores else entries + only_once


def limited(store: str, limit: str, **settings: Any) -> Entry:
    return entry(f"{store}, under {limit}", "ours", store, memory_limit=limit, **settings)


SUITES: dict[str, list[Entry]] = {
    "tall": tall(scores=False),
    "tall-scores": tall(scores=True),
    "taller": [
        *floors("taller.zarr", 1e7 * 512 * 512)[1:],
        entry("**pca-pipeline**", "ours", "taller.zarr", scores=False),
    ],
    "field": [
        *floors("field-48.zarr", 2000 * 181_000 * (2000 + 80)),
        entry("**pca-pipeline**", "ours", "field-48.zarr"),
        entry("dask-ml, default", "dask_ml", "field-48.zarr", scores=True),
        dask_ml_tuned("field-48.zarr", scores=True),
        entry("xeofs", "xeofs", "field-48.zarr", scores=True),
        entry("eofs", "eofs", "field-48.zarr"),
    ],
    "genomes": [
        *floors("genomes.zarr", 1387 * 200_000 * (1387 + 80)),
        entry("**pca-pipeline**, Zarr", "ours", "genomes.zarr", scale="binomial"),
        entry("**pca-pipeline**, `.bed`", "ours", "genomes.bed", scale="binomial"),
        entry("`plink2 --pca`", "plink2", "genomes.bed"),
        entry("dask-ml, default", "dask_ml", "genomes.zarr"),
        entry("dask-ml, exact", "dask_ml", "genomes.zarr", svd_solver="full"),
        dask_ml_tuned("genomes.zarr"),
    ],
    "biobank": [
        entry("**pca-pipeline**", "ours", "biobank.bed", scale="binomial", missing="mean", memory_limit="1GB"),
        entry("`plink2 --pca approx`", "plink2", "biobank.bed", approximate=True),
    ],
    "cohort": [
        entry("**pca-pipeline**: fit, transform, export", "ours_on_cohort", "biobank.bed"),
        entry("plink2: filter and prune, PCA, score", "plink2_on_cohort", "biobank.bed"),
    ],
    "square": [
        *floors("square.zarr", 24_000 * 20_000 * (6 * 4 * 32 + 40)),
        entry("**pca-pipeline**", "ours", "square.zarr"),
        entry("dask-ml, default", "dask_ml", "square.zarr", scores=True),
        dask_ml_tuned("square.zarr", scores=True),
        entry("scikit-learn, in memory", "scikit_learn", "square.zarr", scores=True),
        tuned("scikit-learn", "scikit_learn", "square.zarr", "iterated_power", 1e-6, scores=True, n_oversamples=40),
    ],
    "sparse": [
        entry("**pca-pipeline**", "ours", "cells.h5ad"),
        entry("scikit-learn's ARPACK, in memory", "scikit_learn", "cells.h5ad", scores=True, svd_solver="arpack"),
    ],
    "genes": [
        entry("**pca-pipeline**", "ours", "genes.h5ad"),
        entry("scanpy's `covariance_eigh`, on Dask", "scanpy", "genes.h5ad"),
    ],
    "counts": [
        entry("**pca-pipeline**", "counts.ours_on_counts", "counts.h5ad"),
        entry("scanpy, in memory", "counts.scanpy_on_counts", "counts.h5ad"),
        entry("scanpy, on Dask", "counts.scanpy_on_counts", "counts.h5ad", lazily=True),
    ],
    "embeddings": [
        entry("floor: arithmetic", "arithmetic", "vectors", flops=2e6 * 768 * (768 + 2 * 128)),
        entry("**pca-pipeline**", "embeddings.ours_on_embeddings", "vectors", vector="float32"),
        entry(
            "**pca-pipeline**, `--no-scores`",
            "embeddings.ours_on_embeddings",
            "vectors",
            vector="float32",
            scores=False,
        ),
        entry("faiss's `PCAMatrix`", "embeddings.faiss_on_embeddings", "vectors", vector="float32"),
    ],
    "coupled": [
        entry("**pca-pipeline**", "coupled.ours_coupled", "pressure-48.zarr"),
        entry("xeofs", "coupled.xeofs_coupled", "pressure-48.zarr"),
    ],
    "odd-shapes": [
        entry("**pca-pipeline**, 100 million × 8", "ours", "many-samples.zarr", n_components=8),
        entry("**pca-pipeline**, 100,000 tiny chunks", "ours", "tiny-chunks.zarr"),
    ],
    "small": [
        entry("**pca-pipeline**, in memory", "ours", "sst.zarr", weights="coslat", written=False),
        entry("**pca-pipeline**, written", "ours", "sst.zarr", weights="coslat"),
        entry("xeofs", "xeofs", "sst.zarr", coslat=True),
        entry("eofs", "eofs", "sst.zarr", coslat=True),
    ],
    "start-up": [
        entry("importing xarray, Dask and Zarr", "whole_process", "sst.zarr", fit=False),
        entry("the whole `pca fit` process", "whole_process", "sst.zarr", fit=True),
    ],
    "memory": [
        limited("tall.zarr", "768MB"),
        limited("taller.zarr", "768MB"),
        limited("field-1.zarr", "1GB"),
        limited("field-48.zarr", "1GB"),
        limited("genomes.zarr", "768MB", scale="binomial"),
        limited("square.zarr", "1GB"),
        limited("square-tiled.zarr", "1GB"),
        limited("many-samples.zarr", "768MB", n_components=8),
        limited("many-features.zarr", "768MB"),
        limited("tiny-chunks.zarr", "768MB"),
    ],
    "formats": [limited("table.csv", "1GB"), limited("archive", "1GB"), limited("cells.h5ad", "1GB")],
    "cluster": [
        entry("two workers", "ours_on_workers", "tall.zarr", workers=2),
        entry("one worker", "ours_on_workers", "tall.zarr", workers=1),
        entry("two workers, ten times the samples", "ours_on_workers", "taller.zarr", workers=2),
    ],
    **{
        name: [
            entry("no delay", "cloud.ours_on_s3", "tall.zarr", delay=0, output_there=there),
            entry("50 ms added to each request", "cloud.ours_on_s3", "tall.zarr", delay=0.05, output_there=there),
        ]
        for name, there in (("latency", True), ("latency-local-output", False))
    },
    **{
        f"checkpoints-{name}": [
            entry("without checkpoints", "ours_without_checkpoints", store),
            entry("with checkpoints", "ours", store),
        ]
        for name, store in (("tall", "tall.zarr"), ("field", "field-48.zarr"), ("square", "square.zarr"))
    },
}
