"""Embeddings in Parquet are reduced from 768 numbers to 128, whitened, and written with their IDs."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contestants import Timed

WIDTH, FITTED, KEPT, FILE_ROWS = 768, 256, 128, 100_000


def vectors(files: int, path: Path) -> np.ndarray:
    """As a model gives them: a common direction, and variances that fall as 1/i. Arrow's defaults write them."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    mixing = np.linalg.qr(random.standard_normal((WIDTH, WIDTH)))[0] / np.sqrt(np.arange(1, WIDTH + 1))[:, None]
    mean, total, scatter = 0.06 * random.standard_normal(WIDTH, np.float32), 0, 0
    path.mkdir()
    for first in range(0, files, 5):  # five files in a row differ only in their IDs, which no contestant makes use of
        block = random.standard_normal((FILE_ROWS, WIDTH), np.float32) @ mixing.astype(np.float32) + mean
        for number in range(first, first + 5):
            ids = [f"doc-{number * FILE_ROWS + row:09}" for row in range(FILE_ROWS)]
            table = pa.table({"id": ids, "embedding": pa.FixedSizeListArray.from_arrays(block.ravel(), WIDTH)})
            pq.write_table(table, path / f"part-{number:02}.parquet")
        unit = block.astype(float)
        unit /= np.linalg.norm(unit, axis=1, keepdims=True)
        total, scatter = total + 5 * unit.sum(axis=0), scatter + 5 * (unit.T @ unit)
    count = files * FILE_ROWS
    return np.linalg.eigvalsh(scatter - np.outer(total, total) / count)[::-1][:20] / (count - 1)


def ours_on_embeddings(path: Path, out: Path, vector: str | None = None, **settings: Any) -> Timed:
    import pipeline

    def run() -> dict[str, Any]:
        start, files, limit = time.perf_counter(), f"{path}/*.parquet", {"memory_limit": "1GB"}
        model = pipeline.fit(files, output=out / "fit.zarr", normalize="l2", n_components=FITTED, **limit, **settings)
        note = f"the fit takes {time.perf_counter() - start:.1f} s"
        model.transform(files, output=out / "small.parquet", modes=KEPT, whiten=True, vector=vector, **limit)
        return {"variances": model.dataset.explained_variance.values[:20], "note": note}

    return run


def faiss_on_embeddings(path: Path, out: Path, vector: str | None = None) -> Timed:
    """The files are read once, two at a time, into one matrix. Writing goes as this package's does."""
    from concurrent.futures import ThreadPoolExecutor

    from threadpoolctl import threadpool_info

    # faiss bundles an old OpenBLAS, which gives a CPU that it does not know SSE kernels. NumPy's knows more CPUs.
    os.environ["OPENBLAS_CORETYPE"] = next(each["architecture"] for each in threadpool_info() if "architecture" in each)
    import faiss
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = sorted(path.glob("*.parquet"))

    def run() -> dict[str, Any]:
        start, matrix = time.perf_counter(), np.empty((len(files), FILE_ROWS, WIDTH), np.float32)

        def batches(number: int) -> Iterator[Any]:
            row = 0
            for batch in pq.ParquetFile(files[number]).iter_batches(2048, use_threads=False):
                matrix[number, row : row + len(batch)] = batch["embedding"].flatten().to_numpy().reshape(-1, WIDTH)
                row += len(batch)
                yield batch["id"]

        def write(number: int) -> None:
            scores = small[number]
            columns = {f"PC{mode + 1}": scores[:, mode] for mode in range(KEPT)}
            columns = {"vector": pa.FixedSizeListArray.from_arrays(scores.ravel(), KEPT)} if vector else columns
            plain = {"use_dictionary": False, "compression": {"id": "zstd"}, "write_statistics": ["id"]}
            pq.write_table(pa.table({"id": ids[number], **columns}), out / f"small-{number}.parquet", **plain)

        with ThreadPoolExecutor(faiss.omp_get_max_threads()) as pool:
            ids = list(pool.map(lambda number: pa.chunked_array(list(batches(number))), range(len(files))))
            read, rows = time.perf_counter(), matrix.reshape(-1, WIDTH)
            faiss.normalize_L2(rows)
            pca = faiss.PCAMatrix(WIDTH, KEPT, -0.5)  # this power of the eigenvalues whitens
            pca.max_points_per_d = len(rows)  # by default it trains on a sample of 1,000 vectors for each dimension
            pca.train(rows)
            note = f"reading takes {read - start:.1f} s, and training {time.perf_counter() - read:.1f} s"
            small = pca.apply(rows).reshape(len(files), FILE_ROWS, KEPT)
            list(pool.map(write, range(len(files))))
        # Its eigenvalues are those of the scatter matrix.
        return {"variances": faiss.vector_to_array(pca.eigenvalues)[:20] / (len(rows) - 1), "note": note}

    return run
