"""Gaussians with a mean for each group and one shared covariance, as every summary of a domain has them."""

import base64
import hashlib

import numpy as np
import torch
from torch import Tensor


def group_means(values: Tensor, groups: Tensor, least: int = 0) -> Tensor:
    """Return the G×D means of N×D `values`, for at `least` that many `groups`, which count from 0."""
    counts = groups.bincount(minlength=least)
    return values.new_zeros(len(counts), values.shape[1]).index_add_(0, groups, values) / counts.clamp(min=1)[:, None]


def within_covariance(values: Tensor, groups: Tensor) -> Tensor:
    """Return the pooled covariance of N×D `values` about their groups' means."""
    means = group_means(values, groups)
    residuals = values - means[groups]
    return residuals.T @ residuals / max(1, len(values) - len(means))


def rank_in_group(groups: Tensor) -> Tensor:
    """Return, for each row, how many rows of its group come before it."""
    order = groups.argsort(stable=True)
    return (torch.arange(len(groups)) - torch.searchsorted(groups[order], groups[order]))[order.argsort()]


def unpacked_factor(triangle: Tensor, size: int) -> Tensor:
    """Return the `size`×`size` Cholesky factor from its lower triangle, or one for each of several rows."""
    factor = triangle.new_zeros(*triangle.shape[:-1], size, size)
    rows, columns = torch.tril_indices(size, size)
    factor[..., rows, columns] = triangle
    return factor


def whitened(offsets: Tensor, factor: Tensor) -> Tensor:
    """Return L⁻¹x for each row x of `offsets`, as columns, where L is a covariance's Cholesky `factor`."""
    return torch.linalg.solve_triangular(factor, offsets.T, upper=False)


def shortest_mix(columns: np.ndarray) -> np.ndarray:
    """Return the shares π ≥ 0 that minimise ‖columns·π‖ and sum to 1, within about 1e-4."""
    from scipy.optimize import nnls

    heavy = 100 * max(1.0, float(np.abs(columns).max()))  # the weight of a last row, which asks for that sum
    return nnls(np.vstack([columns, np.full(columns.shape[1], heavy)]), np.append(np.zeros(len(columns)), heavy))[0]


def random_signs(key: bytes, rows: int, columns: int) -> Tensor:
    """Return a matrix of ±1. It comes from a hash, since stored projections must outlive any random generator."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(key).digest(rows * columns // 8), np.uint8))
    return torch.from_numpy(2.0 * bits - 1).float().view(rows, columns)


def to_base64(values: Tensor, dtype: str) -> str:
    return base64.b64encode(values.numpy().astype(dtype).tobytes()).decode()


def from_base64(text: str, dtype: str) -> Tensor:
    """Return the flat float64 values that `to_base64` stored."""
    return torch.from_numpy(np.frombuffer(base64.b64decode(text), dtype).astype(np.float64))
