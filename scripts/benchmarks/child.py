"""Runs one contestant once, in this fresh process, and writes its facts to OUT/facts.json."""

import importlib
import json
import os
import sys
import time
from pathlib import Path

import psutil


def peak_bytes() -> int:
    """`ru_maxrss` would start from the parent's size."""
    line = next(each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith("VmHWM"))
    return int(line.split()[1]) * 1024


def kernel_seconds() -> float:
    times = os.times()
    return times.system + times.children_system


def touch_and_free(size: float) -> None:
    """Some virtual machines hand free pages back to their host after a while. Until then, these are cheap to use."""
    piece = bytes(10**7)
    with os.fdopen(os.memfd_create("touched"), "wb") as file:  # a file in memory does not count in the peak
        for _ in range(round(size / len(piece))):
            file.write(piece)


def main(name: str, store: str, out: str, options: str, touched: str) -> None:
    path, (module, _, function) = Path(store), name.rpartition(".")
    run = getattr(importlib.import_module(f"benchmarks.{module or 'contestants'}"), function)(
        path, Path(out), **json.loads(options)
    )
    touch_and_free(float(touched))
    before, kernel, start = psutil.Process().io_counters().read_chars, kernel_seconds(), time.perf_counter()
    facts = run()
    seconds, read = time.perf_counter() - start, psutil.Process().io_counters().read_chars - before
    kernel = kernel_seconds() - kernel
    stored = sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())
    facts = {"seconds": seconds, "kernel": kernel, "reads": round(read / stored), "peak_bytes": peak_bytes(), **facts}
    Path(out, "facts.json").write_text(json.dumps(facts, default=lambda array: array.tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:])
