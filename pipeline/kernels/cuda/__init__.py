"""Tiles and totals on an NVIDIA GPU. All modules but `card` import CuPy, so only a task that uses the GPU imports them.

All arithmetic is float64. Cards for data centres multiply that as fast as float32, and no library setting can swap in
a shorter format such as TF32, which would make `error_estimate` untrue.
"""
