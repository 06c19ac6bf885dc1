# The winter North Atlantic Oscillation, from an archive of monthly sea-level pressure.
# Point input at your files, then: pca plan configs/climate.yaml, and pca run configs/climate.yaml.
# Paths are relative to this file. docs/preparation.md explains each step.
input: ../data/psl/*.nc  # joined in the order of their dates
output: ../results/nao.zarr
variables: psl

select:
  lat: {start: 20, stop: 80}  # whichever way the axis runs
  lon: {start: -90, stop: 40}  # eastward, on a grid of 0 to 360 or of -180 to 180
  time.month: [12, 1, 2]

anomalies: month  # remove each calendar month's mean...
base_period: [1981, 2010]  # ...taken over these years
detrend: true
weights: coslat  # so that each cell counts by its area

n_components: 4
