"""Each example asserts its own claim, so running it is the test."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.reference import shared

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALLER = {"genomes.py": ["20000"]}


def run(script, arguments, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", [script.name, *arguments])
    runpy.run_path(str(script), run_name="__main__")
    assert not list(folder.iterdir())


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_script(script, tmp_path, monkeypatch, capsys):
    run(script, SMALLER.get(script.name, []), tmp_path, monkeypatch)
    assert capsys.readouterr().out


@pytest.mark.slow
def test_eigenfaces_of_a_folder(tmp_path, monkeypatch, capsys):
    run(EXAMPLES / "eigenfaces.py", [str(shared("faces"))], tmp_path, monkeypatch)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == ["10", "25", "50", "100", "150"]


@pytest.mark.slow
def test_notebook(tmp_path):
    cells = json.loads((EXAMPLES / "el_nino.ipynb").read_text(encoding="utf-8"))["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in code)
    # In a process of its own, since a cluster changes the environment of the process that starts it.
    done = subprocess.run(
        [sys.executable, "-c", "\n".join("".join(cell["source"]) for cell in code)],
        cwd=tmp_path,
        env={**os.environ, "MPLBACKEND": "agg"},
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "Mode 1 follows" in done.stdout
    assert not list(tmp_path.iterdir())
