"""Arithmetic on one tile of the matrix."""
