"""Everything that is written: Zarr arrays, spooled blocks, checkpoints, and the publishing of a result."""
