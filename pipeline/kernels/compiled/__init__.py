"""Compiled twins of the NumPy kernels, for large inputs. Importing any of them loads numba."""
