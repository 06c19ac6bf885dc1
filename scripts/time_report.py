"""Time `pca report` on a result with ten million samples: python scripts/time_report.py [text|dates]

With `text` each sample has a name and one of five groups. With `dates` the samples are a time series.
"""

import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

SAMPLES, FEATURES, CHUNK = 10_000_000, 12, 250_000


def fit(labels: str, result: Path) -> None:
    import dask.array as da
    import numpy as np
    import xarray as xr

    import pipeline

    number = da.arange(SAMPLES, chunks=CHUNK)
    noise = da.random.default_rng(0).standard_normal((SAMPLES, FEATURES), chunks=(CHUNK, FEATURES))
    values = noise * np.linspace(5, 1, FEATURES) + 4 * (number % 5)[:, None] * np.cos(np.arange(FEATURES))
    if labels == "dates":
        coords = {"time": ("sample", np.datetime64("2020-01-01", "ns") + np.arange(SAMPLES).astype("m8[s]"))}
    else:
        names = number.map_blocks(lambda block: np.char.add("id-", block.astype(str)).astype(object), dtype=object)
        groups = number.map_blocks(lambda block: np.array(list("ABCDE"), object)[block % 5], dtype=object)
        coords = {"name": ("sample", names), "group": ("sample", groups)}
    pipeline.fit(xr.DataArray(values.astype("float32"), coords, ("sample", "feature")), output=result)


def main(labels: str = "text") -> None:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.zarr")
        fitting = get_context("spawn").Process(target=fit, args=(labels, result))
        fitting.start()
        fitting.join()
        start = time.perf_counter()
        report = subprocess.Popen([sys.executable, "-m", "pipeline", "report", result, Path(folder, "report.html")])
        _, status, usage = os.wait4(report.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit("The report failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, a peak of {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
