"""The passes over the prepared, unlabelled matrix, the solvers, and the planner that chooses among them.

A pass streams along one side of the matrix, the long one, and sums into arrays the size of the other, the short one.
Tall data streams its samples and wide data its features. Solvers see only A, a matrix of long × short.
"""
