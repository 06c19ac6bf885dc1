import re

import numpy as np
import pandas as pd
import pytest

import pipeline
from tests.plots.test_genome import with_inversion
from tests.reference import shared
from tests.report.pages import report_on
from tests.sources.test_plink import BINOMIAL, cohort, sites, write

pytestmark = pytest.mark.slow


def test_hapmap_is_coloured_by_population_and_has_no_mode_of_one_region(tmp_path):
    bed, table = shared("genotypes/hapmap3.bed"), shared("genotypes/populations.txt")
    settings = BINOMIAL | {"n_components": 6, "labels": table, "exclude": {"population": "ASW"}}
    model = pipeline.fit(bed, output=tmp_path / "r.zarr", **settings)
    model.transform(bed, labels=table, select={"population": "ASW"}, correct_shrinkage=True, output=tmp_path / "s.zarr")
    page = report_on(tmp_path / "r.zarr", "--projected", tmp_path / "s.zarr", "--modes", 1)
    texts = page.pictures["Scores of modes 1 and 2"]
    assert {"population", "CEU", "ASW"} <= set(texts) and any(each.startswith("Projected") for each in texts)
    assert "population" in page.tables[1][0]
    assert "inkage," not in page.html


def test_an_inversion_planted_in_hapmap_is_named(tmp_path):
    library = pytest.importorskip("bed_reader")
    bed = shared("genotypes/hapmap3.bed")
    variants = pd.read_csv(bed.with_suffix(".bim"), sep="\t", header=None)
    run = np.flatnonzero(variants[0] == 8)[50:80]
    planted = write(tmp_path / "a", with_inversion(library.open_bed(bed).read(), run), variants)
    pipeline.fit(planted, output=tmp_path / "r.zarr", **BINOMIAL | {"n_components": 8})
    flags = re.findall(r"Mode \d+</a>: (.*?), where", report_on(tmp_path / "r.zarr", "--modes", 0).html)
    assert set(flags) == {f"chromosome 8 from {variants[3][run[0]]:,} to {variants[3][run[-1]]:,}"}


def test_a_chromosome_stays_text_and_a_table_colours_the_projected(tmp_path):
    variants = sites(550).astype({"chr": str}).replace({"chr": {"5": "<i>$x$"}})
    bed = write(tmp_path / "a", with_inversion(cohort(200, 550), slice(210, 230)), variants)
    settings = BINOMIAL | {"n_components": 5, "exclude": {"sample": "007"}}
    pipeline.fit(bed, output=tmp_path / "r.zarr", **settings).transform(
        bed, correct_shrinkage=False, output=tmp_path / "s.csv"
    )
    (tmp_path / "t.txt").write_text(
        "IID group\n" + "".join(f"{i:03} {'lone' if i == 7 else 'x'}\n" for i in range(200))
    )
    options = ["--projected", tmp_path / "s.csv", "--labels", tmp_path / "t.txt", "--color", "group"]
    page = report_on(tmp_path / "r.zarr", *options)
    assert "chromosome &lt;i&gt;$x$ from 310 to 329" in page.html and "i" not in page.tags
    assert "lone" in page.pictures["Scores of modes 1 and 2"]
