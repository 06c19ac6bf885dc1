"""The tutorial, the guide and the README's job, run as they are printed."""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.reference import reference
from tests.test_recipes import atlantic, pressure

ROOT = Path(__file__).parents[1]


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)


def save(config):
    """Under the name that its first line gives."""
    Path(config.splitlines()[0].removeprefix("# ")).write_text(config, encoding="utf-8")


def shell(command):
    """What a terminal would show."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "timeout": 200}
    done = subprocess.run(["bash", "-ec", command], env={**os.environ, "PATH": path}, **options)
    assert done.returncode == 0 and "warning" not in done.stdout.lower(), done.stdout
    return done.stdout


def steady(output):
    """Without the figures that are only estimates: rounding errors and peak memory."""
    return re.sub(r"\de-1\d$|\d+ MB a process", "#", output, flags=re.MULTILINE)


def follow(page):
    names = {}
    for language, text in blocks((ROOT / "docs" / page).read_text(encoding="utf-8")):
        if language == "yaml":
            save(text)
        elif language == "console":
            for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, _, shown = step.partition("\n")
                pattern = re.escape(steady(shown)).replace(re.escape("...\n"), ".*").replace(re.escape("..."), ".*")
                assert re.fullmatch(pattern, steady(printed := shell(command)), re.DOTALL), f"{command}\n{printed}"
        elif language == "pycon":
            session = doctest.DocTestParser().get_doctest(text, names, page, None, 0)
            assert not doctest.DocTestRunner(verbose=False).run(session, clear_globs=False).failed
            names = session.globs
        else:
            assert text.startswith("pip install"), f"this block was not run:\n{text}"


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow("tutorial.md")
    assert len(Path("scores.csv").read_text().splitlines()) == 1 + 54
    assert "<img" in Path("modes.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_guide_to_genotypes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/cohort/make.py", ".")
    follow("genotypes.md")
    flagged = ['id="linkage"' in Path(name).read_text(encoding="utf-8") for name in ("first.html", "ancestry.html")]
    assert flagged == [True, False]
    people = pd.read_table("covariates.txt").merge(pd.read_table("populations.txt", sep=" "))
    scores = people[["PC1", "PC2"]]
    within = scores - scores.groupby(people.population).transform("mean")
    assert len(people) == 600 and (within.var() < 0.05 * scores.var()).all()


@pytest.mark.slow
def test_the_job_in_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monthly, _ = pressure(12, seed=0)
    Path("psl").mkdir()
    for year, field in monthly.groupby("time.year"):
        field.to_netcdf(f"psl/psl_{year}.nc")
    monthly[:24].to_netcdf("model-run.nc")

    section = (ROOT / "README.md").read_text(encoding="utf-8").split("\n## Use\n")[1].split("\n## ")[0]
    job, names = dict(blocks(section)), {}
    save(job["yaml"])
    shell(job["sh"])
    exec(job["python"], names)

    winter = monthly.sel(time=monthly.time.dt.season == "DJF")
    matrix, weights = atlantic(winter)
    days, months = (winter.time - winter.time[0]).dt.days.values, winter.time.dt.month.values
    design = np.column_stack([days, months[:, None] == [12, 1, 2]]).astype(float)
    expected = reference(matrix - design @ np.linalg.lstsq(design, matrix)[0], 4, weights=weights)
    np.testing.assert_allclose(names["model"].dataset.explained_variance, expected.variance, rtol=1e-6)
    # The reference has the longitudes in another order, which may give the other sign.
    np.testing.assert_allclose(abs(names["index"]), abs(expected.scores[:, 0]), atol=0.01)
    np.testing.assert_allclose(names["simulated"], names["model"].dataset.scores[:6], atol=0.01)
    assert "<img" in Path("nao.html").read_text(encoding="utf-8")
