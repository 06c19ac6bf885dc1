"""Eigenfaces: how well a few modes rebuild images, and how much smaller they are.

Usage: python eigenfaces.py [FOLDER_OF_IMAGES]
Without a folder it takes scikit-learn's handwritten digits (Alpaydin and Kaynak), which have only 64 pixels.
"""

import sys
import tempfile

import numpy as np
from sklearn.datasets import load_digits

import pipeline

if sys.argv[1:]:
    with tempfile.TemporaryDirectory() as folder:
        # `fit` reads a folder too. The pixels are loaded here only to measure the error against them.
        images = pipeline.convert(sys.argv[1], f"{folder}/images.zarr")["image"].values.astype(float)
else:
    images = load_digits().images

count, pixels = len(images), images[0].size
steps = [modes for modes in (10, 25, 50, 100, 150) if modes < min(count, pixels)] or [1]
model = pipeline.fit(images, n_components=steps[-1])
kept = model.dataset.explained_variance_ratio.cumsum().values
spread = ((images - images.mean(axis=0)) ** 2).sum()

print("modes  variance kept  error (RMS)  compression")
for modes in steps:
    squares = ((model.reconstruct(modes=modes).values - images) ** 2).sum()
    stored = modes * (count + pixels) + pixels  # numbers: the scores, the modes and the mean image
    print(f"{modes:5}  {kept[modes - 1]:13.1%}  {np.sqrt(squares / images.size):11.2f}  {images.size / stored:10.1f}×")
    assert np.isclose(squares / spread, 1 - kept[modes - 1], rtol=1e-3)  # the error is the variance left out
