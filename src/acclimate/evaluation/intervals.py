"""Intervals at 95 %."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

ALPHA = 0.05
Z = 1.96
# Shares of the largest stake that cannot bankrupt. Small ones pay after thousands of labels, large ones after ten.
STAKES = np.array([0.02, 0.05, 0.1, 0.17, 0.27, 0.4, 0.6, 0.8, 0.95])
STAKE_WEIGHTS = np.array([1, 1, 2, 3, 4, 4, 3, 2, 1]) / 21
LEAST_JACKKNIFED = 4
MOST_GROUPS, MOST_ROWS = 100, 2000  # of a jackknife

Interval = tuple[float, float]


def wilson(right: int, count: int) -> Interval:
    """For a share of successes."""
    from scipy.stats import binomtest

    low, high = binomtest(right, count).proportion_ci(1 - ALPHA, method="wilson")
    return float(low), float(high)


def confidence_sequence(values: np.ndarray, population: int | None = None) -> Interval:
    """For the mean of values from −1 to 1. It holds however often one looks (Waudby-Smith and Ramdas 2024).

    A gambler bets against each candidate mean μ, and has the wealth Π (1 + λ(x_i − μ_i)) after the draws x_i. If μ is
    right the game is fair, and the wealth reaches 2/α with probability α/2 at most, ever. Values drawn in this order
    from a `population` of known size have μ_i = (population·μ − Σ_{j<i} x_j) / (population − i), and otherwise μ_i = μ.
    """
    return _lowest_mean(values, population), -_lowest_mean(-values, population)


def _lowest_mean(values: np.ndarray, population: int | None) -> float:
    count = len(values)
    low = -1.0 if population is None else float(values.sum() - (population - count)) / max(population, 1)
    if not count or count == population:
        return low
    earlier = values.cumsum() - values

    def refuted(mean: float) -> bool:
        means = mean if population is None else (population * mean - earlier) / (population - np.arange(count))
        # A stake s of the largest, λ = s / (1 + μ), multiplies the wealth by 1 − s + s·(1 + x) / (1 + μ).
        odds = (1 + values) / np.maximum(1 + means, 1e-12)
        log_wealth = np.log1p(STAKES[:, None] * (odds - 1)).sum(1)
        return bool(np.logaddexp.reduce(log_wealth + np.log(STAKE_WEIGHTS)) >= math.log(2 / ALPHA))

    high = float(values.mean())
    for _ in range(30):  # the wealth falls as the mean rises
        middle = (low + high) / 2
        low, high = (middle, high) if refuted(middle) else (low, middle)
    return low


def jackknife(statistic: Callable[[Tensor], float], count: int, limits: Interval) -> Interval:
    """For any statistic of some of `count` rows, at one look: Student's t on its values without each (Tukey 1958).

    Unlike the bootstrap's, it is not too narrow on five rows. Of many rows, it leaves out groups of a sample, and
    scales the margin to all. Where it has nothing to say, it returns the statistic's `limits`.
    """
    from scipy.stats import t

    if count < LEAST_JACKKNIFED:
        return limits
    rows = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:MOST_ROWS]
    groups = min(len(rows), MOST_GROUPS)
    group = torch.arange(len(rows)) % groups
    left_out = np.array([statistic(rows[group != number]) for number in range(groups)])
    whole = statistic(torch.arange(count))
    variance = (groups - 1) * left_out.var() * len(rows) / count
    if not math.isfinite(whole + variance):
        return limits
    margin = float(t.ppf(1 - ALPHA / 2, groups - 1)) * math.sqrt(variance)
    return max(limits[0], whole - margin), min(limits[1], whole + margin)


def paired_mean(before: Tensor, after: Tensor) -> tuple[float, Interval]:
    """The fall in the mean of these errors, with the interval of Agresti and Min (2005), at one look.

    For errors of 0 and 1, that adds half an image to each of the four outcomes. For others, the two halves that differ
    do so by the largest difference that was seen.
    """
    gains = (before - after).double()
    count = len(before) + 2
    largest = float(gains.abs().max()) or float(torch.cat([before, after]).eq(0).any()) or float(before.abs().max())
    centre = float(gains.sum()) / count
    width = Z * math.sqrt(float(gains.square().sum()) + largest**2 - count * centre**2) / count
    return float(gains.mean()), (max(-largest, centre - width), min(largest, centre + width))
