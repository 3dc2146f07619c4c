"""Intervals at 95 %."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

ALPHA = 0.05
Z = 1.96
# Bets, as shares of the largest that cannot bankrupt. Small ones pay after thousands of labels, large ones after ten.
STAKES = np.array([0.02, 0.05, 0.1, 0.17, 0.27, 0.4, 0.6, 0.8, 0.95])
STAKE_WEIGHTS = np.array([1, 1, 1, 2, 2, 3, 5, 6, 3]) / 24  # most adapters worth shipping fix far more than they break
LEAST_JACKKNIFED = 4
MOST_GROUPS, MOST_ROWS = 30, 2000  # of a jackknife. Each group costs one scoring of the other rows.
EFFECT_PRECISION = 0.25  # so that `t_sequence` is tightest on a handful of draws

Interval = tuple[float, float]


def wilson(right: int, count: int) -> Interval:
    """Return the Wilson interval for a binomial proportion."""
    from scipy.stats import binomtest

    low, high = binomtest(right, count).proportion_ci(1 - ALPHA, method="wilson")
    return float(low), float(high)


def confidence_sequence(
    lows: np.ndarray, highs: np.ndarray, alphas: tuple[float, float] = (ALPHA / 2, ALPHA / 2)
) -> Interval:
    """Return an anytime-valid interval for the mean of independent x_i in [−1, 1], given lows_i ≤ x_i ≤ highs_i.

    A gambler bets that the mean lies above μ, and has the wealth W_t = Π_{i≤t} (1 + λ(x_i − μ)) after t draws. If μ is
    right the game is fair, so W_t ever reaches 1/α with probability α at most (Ville's inequality; Waudby-Smith and
    Ramdas 2024). Putting lows_i for x_i only lowers each W_t. So it does not matter which draws were revealed, or why,
    or how often one looks: μ is refuted if the lowered wealth reaches 1/α at any t. `alphas` has the α of each end.
    """
    return mean_lower_bound(lows, alphas[0]), -mean_lower_bound(-highs, alphas[1])


def mean_lower_bound(values: np.ndarray, alpha: float) -> float:
    """Return the lower end of `confidence_sequence`. The chance that it is ever too high is at most `alpha`."""
    values = np.trim_zeros(1 + values, "b") - 1  # the wealth only falls over these

    def refuted(mean: float) -> bool:
        # A stake s of the largest, λ = s / (1 + μ), multiplies the wealth by 1 − s + s·(1 + x) / (1 + μ).
        log_wealth = np.log1p(STAKES[:, None] * ((1 + values) / (1 + mean) - 1)).cumsum(1)
        return bool((STAKE_WEIGHTS @ np.exp(log_wealth.clip(-50, 50))).max(initial=0) >= 1 / alpha)

    low = -1.0
    high = 1.0
    for _ in range(24):  # the wealth falls as the mean rises
        middle = (low + high) / 2
        if refuted(middle):
            low = middle
        else:
            high = middle
    return low


def share_sequence(hits: int, count: int, alpha: float) -> Interval:
    """Return an anytime-valid interval for a share: all p with (n + 1)·C(n, k)·p^k·(1 − p)^(n − k) > α.

    The bound is from Robbins (1970).
    """
    from scipy.optimize import brentq
    from scipy.special import betaln, xlog1py, xlogy

    def room(share: float) -> float:
        likelihood = xlogy(hits, share) + xlog1py(count - hits, -share)
        return float(likelihood - betaln(hits + 1, count - hits + 1) - math.log(alpha))

    tiny = 1e-15
    low = brentq(room, tiny, hits / count) if hits else 0.0
    high = brentq(room, hits / count, 1 - tiny) if hits < count else 1.0
    return float(low), float(high)


def t_sequence(count: int, alpha: float = ALPHA) -> float:
    """Return the anytime-valid margin, in standard deviations, for the mean of `count` normal draws.

    The t-test's likelihood ratio, mixed over effects from N(0, 1/c), is a martingale (Lai 1976). With
    q = (α²c / (n + c))^(1/n), it stays below 1/α within √((n + c)(1 − q) / (q(n + c) − c)) deviations, taken over n.
    """
    if count < LEAST_JACKKNIFED:
        return math.inf
    total = count + EFFECT_PRECISION
    q = (alpha**2 * EFFECT_PRECISION / total) ** (1 / count)
    if q * total <= EFFECT_PRECISION:
        return math.inf
    return math.sqrt(total * (1 - q) / (q * total - EFFECT_PRECISION) * (count - 1) / count)


def jackknife_std(statistic: Callable[[np.ndarray], Any], places: np.ndarray) -> np.ndarray:
    """Return the jackknife standard deviation of one unit's contribution to a statistic, or to each of several.

    `places` has each row's unit, and `statistic` takes a mask of the rows.
    """
    units = np.unique(places, return_inverse=True)[1]
    count = int(units.max()) + 1
    return np.sqrt(count * _jackknife_variance(statistic, units, min(count, MOST_GROUPS)))


def _jackknife_variance(statistic: Callable[[np.ndarray], Any], units: np.ndarray, groups: int) -> np.ndarray:
    """Return the jackknife variance, with the units split into `groups` that are left out in turn."""
    return (groups - 1) * np.var([statistic(units % groups != number) for number in range(groups)], axis=0)


def t_lower_bound(value: float, deviation: float, count: int, gaps: int, worst: float, alpha: float) -> float:
    """Return the `t_sequence` lower bound for `count` draws of mean `value`, plus `gaps` draws at `worst`."""
    total = count + gaps
    margin = t_sequence(total, alpha)
    if not math.isfinite(margin + value + deviation):
        return -math.inf
    mean = (count * value + gaps * worst) / total
    squares = (count - 1) * deviation**2 + count * gaps / total * (value - worst) ** 2
    return mean - margin * math.sqrt(squares / (total - 1))


def jackknife(statistic: Callable[[Tensor], float], count: int, limits: Interval) -> Interval:
    """Return a fixed-sample jackknife t interval for any statistic of a subset of `count` rows (Tukey 1958).

    Unlike the bootstrap's, it is not too narrow on five rows. Of many rows, it leaves out groups of a sample, and
    scales the margin to all. With too few rows or an undefined statistic, it returns `limits`.
    """
    from scipy.stats import t

    if count < LEAST_JACKKNIFED:
        return limits
    rows = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:MOST_ROWS]
    groups = min(len(rows), MOST_GROUPS)
    whole = statistic(torch.arange(count))
    variance = _jackknife_variance(lambda kept: statistic(rows[kept]), np.arange(len(rows)), groups) * len(rows) / count
    if not math.isfinite(whole + variance):
        return limits
    margin = float(t.ppf(1 - ALPHA / 2, groups - 1)) * math.sqrt(variance)
    return max(limits[0], whole - margin), min(limits[1], whole + margin)


def paired_mean(before: Tensor, after: Tensor) -> tuple[float, Interval]:
    """Return the fall in the mean of paired errors, with the fixed-sample interval of Agresti and Min (2005).

    For errors of 0 and 1, that adds half an image to each of the four outcomes. For others, the two halves that differ
    do so by the largest difference that was seen.
    """
    gains = (before - after).double()
    count = len(before) + 2
    largest = float(gains.abs().max()) or float(torch.cat([before, after]).eq(0).any()) or float(before.abs().max())
    centre = float(gains.sum()) / count
    width = Z * math.sqrt(float(gains.square().sum()) + largest**2 - count * centre**2) / count
    return float(gains.mean()), (max(-largest, centre - width), min(largest, centre + width))
