"""Orthonormal bases in blocks. The device holds their tall matrices; small ones are plain arrays."""

from typing import Any

import numpy as np
import scipy.linalg

from pipeline.core.boxes import Array
from pipeline.kernels.dense import sum_of_squares
from pipeline.kernels.device import Device

Tall = Any
Basis = tuple[Tall, ...]


def remove_span(columns: Tall, basis: Basis, device: Device, most_cancelled: float) -> Array:
    """Subtract the part within the basis, and return that part's coordinates.

    Rounding leaves a trace of it. So where that part was over so many times what is left, the trace is subtracted too:
    twice is enough (Daniel, Gragg, Kaufman and Stewart, 1976).
    """

    def subtract(block: Tall) -> Array:
        part: Array = block.T @ columns
        device.add_product(columns, block, -part)
        return part

    overlap = np.vstack([subtract(block) for block in basis])
    if (sum_of_squares(overlap) > most_cancelled**2 * sum_of_squares(columns)).any():
        overlap += np.vstack([subtract(block) for block in basis])
    return overlap


def orthonormal(columns: Tall, device: Device) -> Tall:
    """By Cholesky QR where one sweep of it is accurate, since it runs at the speed of a product."""
    gram = columns.T @ columns
    low, high = np.linalg.eigvalsh(gram)[[0, -1]]
    if low > high * 1e-12:
        nearly = device.multiply(columns, np.linalg.inv(np.linalg.cholesky(gram, upper=True)))
        return nearly if low > high / 4 else orthonormal(nearly, device)
    exactly = scipy.linalg.qr(device.get(columns), mode="economic", check_finite=False)[0]
    return device.put(np.ascontiguousarray(exactly))


def combine(basis: Basis, mixing: Array, device: Device) -> Tall:
    combined, start = device.zeros((basis[0].shape[0], mixing.shape[1])), 0
    for block in basis:
        device.add_product(combined, block, mixing[start : start + block.shape[1]])
        start += block.shape[1]
    return combined
