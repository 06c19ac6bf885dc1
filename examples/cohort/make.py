"""Writes a small simulated cohort into the current folder, with the faults of a real one. docs/genotypes.md uses it."""

from pathlib import Path

import bed_reader
import numpy as np

PEOPLE, RELATED, VARIANTS = 600, 60, 4000  # the variants are of each chromosome
POPULATIONS = np.array(["coast", "hills", "islands"])


def haplotypes(random: np.random.Generator, frequencies: np.ndarray) -> np.ndarray:
    """Neighbouring alleles mostly share one draw, which links them."""
    draws = random.random((2, *frequencies.shape))
    for variant in range(1, VARIANTS):
        linked = random.random((2, PEOPLE)) < 0.7
        draws[..., variant] = np.where(linked, draws[..., variant - 1], draws[..., variant])
    return draws < frequencies


def main() -> None:
    random = np.random.default_rng(0)
    names, homes = np.array([f"p{i:03}" for i in range(PEOPLE)]), random.integers(3, size=PEOPLE)
    homes[-RELATED:] = homes[:RELATED]
    about_people = {"iid": names, "fid": names}
    for chromosome in "123":
        ancestral = random.beta(0.6, 1.5, VARIANTS)
        drifted = ancestral + 0.1 * np.sqrt(ancestral * (1 - ancestral)) * random.standard_normal((3, VARIANTS))
        alleles = haplotypes(random, drifted[homes])
        alleles[0, -RELATED:] = alleles[0, :RELATED]  # each of the last people shares half of another's genome
        if chromosome == "2":  # an inversion, whose variants are inherited as one
            alleles[..., 1000:1300] ^= random.random((2, PEOPLE, 1)) < 0.4
        calls = alleles.sum(axis=0).astype(float)
        calls[random.random(calls.shape) < random.exponential(0.005, VARIANTS)] = np.nan
        about_variants = {
            "chromosome": [chromosome] * VARIANTS,
            "sid": [f"rs{chromosome}{i:04}" for i in range(VARIANTS)],
            "bp_position": 10_000 * np.arange(1, VARIANTS + 1),
            "allele_1": ["A"] * VARIANTS,
            "allele_2": ["G"] * VARIANTS,
        }
        bed_reader.to_bed(f"chr{chromosome}.bed", calls, about_people | about_variants)
    rows = (f"{name} {population}\n" for name, population in zip(names, POPULATIONS[homes], strict=True))
    Path("populations.txt").write_text("IID population\n" + "".join(rows))
    Path("related.txt").write_text("".join(f"{name}\n" for name in names[-RELATED:]))
    Path("long-range-ld.txt").write_text("2 10000000 13000000\n")


if __name__ == "__main__":
    main()
