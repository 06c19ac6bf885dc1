"""Building blocks that know nothing of PCA: boxes of arrays, locations, buffers, records, memory and progress."""
