"""One run of one contestant, under caps that keep it from taking the machine down."""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

CHECKOUT = Path(__file__).resolve().parents[2]
Facts = dict[str, Any]


def measure(
    contestant: str, store: Path, options: Facts, seconds: float, memory: float, code: Path, touched: float
) -> Facts:
    """`code` is the folder from which the contestant imports `pipeline`. It first uses and frees `touched` bytes."""
    environment = os.environ | {"PYTHONPATH": f"{code}{os.pathsep}{CHECKOUT / 'scripts'}", "PYTHONSAFEPATH": "1"}
    with tempfile.TemporaryDirectory(dir=store.parent) as out, Path(out, "log").open("w+") as log:
        arguments = [contestant, str(store), out, json.dumps(options), str(touched)]
        command = [sys.executable, "-m", "benchmarks.child", *arguments]
        child = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
        # Polling alone is too slow for a peer that fills the memory in one allocation.
        resource.prlimit(child.pid, resource.RLIMIT_DATA, (int(memory * 1.15),) * 2)
        Path(f"/proc/{child.pid}/oom_score_adj").write_text("1000")
        start, peak, failure = time.monotonic(), 0, None
        try:
            while child.poll() is None and failure is None:
                peak = max(peak, _resident(child.pid))
                if peak > memory:
                    failure = f"stopped at {memory / 1e9:.0f} GB"
                elif time.monotonic() - start > seconds:
                    failure = f"stopped at {seconds:.0f} s"
                time.sleep(0.2)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        if Path(out, "facts.json").exists():
            facts = json.loads(Path(out, "facts.json").read_text())
            return facts | {"peak_bytes": facts["peak_bytes"] and max(peak, facts["peak_bytes"])}
        log.seek(0)
        return {"failure": failure or f"failed: {log.read().strip().splitlines()[-1][:160]}"}


def _resident(pid: int) -> int:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    return 0
