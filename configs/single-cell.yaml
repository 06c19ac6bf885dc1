# PCA of single cells. X should be normalised and log-transformed already. See docs/tables.md.
input: ../data/cells.h5ad
output: ../results/cells-pca.zarr

# variables: lognorm  # a layer, in place of X
select:
  highly_variable: [true]  # any column of var or obs
n_components: 50
memory_limit: 4GB
