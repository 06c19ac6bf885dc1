"""The cache of compiled loops, from fresh processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.kernels.compiled.loops import compiled

pytestmark = pytest.mark.slow

SQUARES = """
import sys, numpy as np
from pipeline.kernels.compiled.sweeps import sum_of_squares
print(sum_of_squares(np.full((9, 1), 2, "f4"))[0], "numba" in sys.modules)
"""


def run(folder, **environment):
    """The sum that a loop gives, and whether it had to be compiled."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache"), **environment}
    done = subprocess.run([sys.executable, "-c", SQUARES], env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_cached_code_runs_without_numba_and_is_remade_if_torn(tmp_path):
    assert (run(tmp_path), run(tmp_path)) == ("36.0 True", "36.0 False")
    (file,) = (tmp_path / "cache").glob("sweeps.*")
    file.write_bytes(file.read_bytes()[:-100])
    assert (run(tmp_path), run(tmp_path)) == ("36.0 True", "36.0 False")


def test_a_change_in_another_file_is_noticed(tmp_path):
    shutil.copytree(Path(pipeline.__file__).parent, tmp_path / "pipeline", ignore=shutil.ignore_patterns("__pycache__"))
    assert run(tmp_path) == "36.0 True"
    vectors = tmp_path / "pipeline/kernels/compiled/vectors.py"
    vectors.write_text(vectors.read_text() + "\n")
    assert run(tmp_path) == "36.0 True"


def test_where_the_cache_cannot_be_written(tmp_path):
    (tmp_path / "cache").write_text("a file")
    elsewhere = {"XDG_CACHE_HOME": str(tmp_path / "home")}
    assert (run(tmp_path, **elsewhere), run(tmp_path, **elsewhere)) == ("36.0 True", "36.0 False")
    assert run(tmp_path, XDG_CACHE_HOME=str(tmp_path / "cache")) == "36.0 True"


def test_numba_turned_off_is_named(tmp_path):
    with pytest.raises(AssertionError, match="SettingsError: NUMBA_DISABLE_JIT is set"):
        run(tmp_path, NUMBA_DISABLE_JIT="1")


@compiled
def _weigh(values, step, weight, negates, out):
    for i in range(0, len(values), step):
        out[0] += values[i, 1] * (-weight if negates else weight)
    return len(values)


def test_arguments_arrive_and_an_error_is_raised(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    values, out = np.arange(24, dtype=np.int16).reshape(4, 6)[::-1, ::2], np.zeros(1)
    assert _weigh(values, np.int32(2), 0.1, np.True_, out) == 4
    assert out[0] == pytest.approx(-0.1 * values[::2, 1].sum())
    with pytest.raises(RuntimeError, match="_weigh"):
        _weigh(values, 0, 0.1, True, out)
