"""Genotype files as the real plink2 writes them, from a VCF whose values are known."""

import os
import pickle
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipeline.sources import open_source
from pipeline.sources.source import Request
from tests.sources.test_plink import cohort, sites

_CALLS = {0: "0/0", 1: "0/1", 2: "1/1"}


def plink2(out, *arguments):
    if not shutil.which("plink2"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no plink2 on PATH")
    command = ["plink2", *map(str, arguments), "--out", str(out), "--threads", "1", "--memory", "700"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return out


def vcf(path, cells, variants=None, fields="GT", people=None):
    """`cells` is samples × variants of text. REF is the second allele of `sites`."""
    variants = sites(cells.shape[1]) if variants is None else variants
    names = people or [f"{number:03}" for number in range(len(cells))]
    lines = [
        "##fileformat=VCFv4.2",
        '##FORMAT=<ID=DS,Number=A,Type=Float,Description="Dosage">',
        "\t".join(["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT", *names]),
    ]
    for site, row in zip(variants.itertuples(), cells.T, strict=True):
        lines.append("\t".join(map(str, [site.chr, site.bp, site.id, site.a2, site.a1, ".", ".", ".", fields, *row])))
    path = path.with_name(f"{path.name}.vcf")
    path.write_text("\n".join(lines) + "\n")
    return path


def as_calls(counts):
    return np.vectorize(lambda each: _CALLS.get(each, "./."), [object])(counts)


def imported(stem, values, *output, **about):
    """Counts or dosages, written by plink2 with these arguments."""
    if np.nansum(values % 1):
        cells = np.where(np.isnan(values), ".", values.astype(str))
        given = [vcf(stem, cells, fields="DS", **about), "dosage=DS"]
    else:
        given = [vcf(stem, as_calls(values), **about)]
    plink2(stem, "--vcf", *given, *output)
    given[0].unlink()
    stem.with_name(f"{stem.name}.log").unlink()
    return stem


def dosages(samples=61, variants=200):
    """Multiples of 1/64, which a .pgen holds exactly. Some variants have only hard calls, and some few dosages."""
    counts, random = cohort(samples, variants), np.random.default_rng(1)
    uncertain = random.random(counts.shape) < np.resize([0, 0.05, 0.5, 1], variants)
    return np.abs(counts - uncertain * random.integers(1, 30, counts.shape) / 64)


def field_of(path, scale="none"):
    return open_source(path, Request(scale=scale)).fields["genotype"]


def boxes(samples, variants):
    """Runs and scattered positions, in any order."""
    random = np.random.default_rng(0)
    rows = [slice(0, samples), slice(5, samples - 6), slice(7, 8), random.permutation(samples)[: samples // 3]]
    columns = [slice(0, variants), slice(33, 34), slice(41, variants - 9), random.permutation(variants)[:70]]
    return [(each, other) for each in rows for other in columns]


def assert_reads(field, expected, atol=0):
    """Every kind of box, from several threads at once, after the field was used and then sent to a worker."""

    def check(box):
        values = sent.read(box)
        values = np.where(values < 0, np.nan, values) if field.dtype.kind == "i" else values
        np.testing.assert_allclose(values, expected[box[0]][:, box[1]], rtol=0, atol=atol)

    field.read()
    sent = pickle.loads(pickle.dumps(field))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, boxes(*expected.shape) * 2))
