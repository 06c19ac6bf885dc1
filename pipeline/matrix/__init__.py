"""The prepared, unlabelled matrix. Masks, gaps, centring, scale and weights live here alone.

A pass streams along one side of the matrix, the long one, and sums into arrays the size of the other, the
short one. `TallMatrix` streams samples and `WideMatrix` streams features. Solvers see only A, a matrix of
long × short, whichever it is.
"""
