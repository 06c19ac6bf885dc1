# PCA of a table, with a row for each sample. Paths are relative to this file. See docs/tables.md.
input: ../data/measurements.csv  # or a glob of Parquet files
output: ../results/measurements-pca.zarr

# variables: [height, weight, age]  # default: every numeric column; the others label the samples
scale: std     # the columns have different units
missing: drop  # leave out rows with a gap
n_components: 0.9  # as many modes as hold 90% of the variance
