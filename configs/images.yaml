# Eigenimages of a folder of images of one size. Needs the extra `images`.
# Paths are relative to this file. docs/inputs.md describes the formats.
input: ../data/faces  # subfolders too; each file's folder becomes a label
output: ../results/faces.zarr

# select:
#   y: {start: 10, stop: 99}  # rows from the top, counted from 0; both ends are included
#   channel: green  # of colour images

n_components: 0.9  # as many modes as hold 90% of the variance
