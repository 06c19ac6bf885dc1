"""Genes mirror geography: two modes of simulated genotypes redraw the map of where people live.

Usage: python genomes.py [VARIANTS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import zarr
from scipy.linalg import orthogonal_procrustes

import pipeline

PEOPLE, VARIANTS, CHUNK = 1387, int(sys.argv[1]) if sys.argv[1:] else 200_000, 5000

random = np.random.default_rng(0)
homes = random.uniform(-1, 1, (PEOPLE, 2))
homes -= homes.mean(axis=0)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "genotypes.zarr")
    genotypes = zarr.create_array(path, shape=(PEOPLE, VARIANTS), chunks=(PEOPLE, CHUNK), dtype="int8")
    for start in range(0, VARIANTS, CHUNK):
        # Each variant grows slightly more common in some direction. Alone, it says almost nothing of a home.
        count = min(CHUNK, VARIANTS - start)
        frequency = random.uniform(0.15, 0.85, count) + homes @ random.normal(0, 0.02, (2, count))
        inherited = random.random((2, PEOPLE, count), np.float32) < frequency
        genotypes[:, start : start + count] = inherited.sum(axis=0, dtype=np.int8)
    modes = pipeline.fit(path, n_components=3, scale="binomial").dataset

# The modes know nothing of north or of kilometres, so turn and scale them before comparing.
scores = modes.scores.values[:, :2].astype(float)
rotation, overlap = orthogonal_procrustes(scores, homes)
found = scores @ rotation * overlap / (scores**2).sum()
recovered = 1 - ((found - homes) ** 2).sum() / (homes**2).sum()
shares = modes.explained_variance_ratio.values

print(f"{PEOPLE:,} people × {VARIANTS:,} variants. The first modes hold {', '.join(f'{s:.2%}' for s in shares)}.")
print(f"After a rotation, two modes give {recovered:.1%} of the variance of the homes.")
print(f"Half of the people are placed within {np.median(np.hypot(*(found - homes).T)) / 2:.1%} of the map's width.")

assert recovered > 0.8
assert shares[:2].sum() < 0.01  # a tiny share of the variance can hold all of the structure
