"""Intervals at 95 %."""

import math
from collections.abc import Callable

import numpy as np

ALPHA = 0.05
Z = 1.96
# Shares of the largest stake that cannot bankrupt. Small ones pay after thousands of labels, large ones after ten.
STAKES = np.array([0.02, 0.05, 0.1, 0.17, 0.27, 0.4, 0.6, 0.8, 0.95])
STAKE_WEIGHTS = np.array([1, 1, 2, 3, 4, 4, 3, 2, 1]) / 21
RESAMPLES, RESAMPLED_ROWS = 200, 2000
LEAST_JACKKNIFED = 4

Interval = tuple[float, float]


def wilson(right: int, count: int) -> Interval:
    """For a share of successes (Wilson 1927)."""
    centre = (right + Z**2 / 2) / (count + Z**2)
    margin = Z * math.sqrt(right * (count - right) / count + Z**2 / 4) / (count + Z**2)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def confidence_sequence(values: np.ndarray, population: int | None = None) -> Interval:
    """For the mean of values from −1 to 1. It holds however often one looks (Waudby-Smith and Ramdas 2024).

    A gambler bets against each candidate mean μ, and has the wealth Π (1 + λ(x_i − μ_i)) after the draws x_i. If μ is
    right the game is fair, and the wealth reaches 2/α with probability α/2 at most, ever. Values drawn in this order
    from a `population` of known size have μ_i = (population·μ − Σ_{j<i} x_j) / (population − i), and otherwise μ_i = μ.
    """
    low, high = _lowest_mean(values, population), -_lowest_mean(-values, population)
    return low, high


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


def jackknife(whole: float, left_out: np.ndarray, limits: Interval) -> Interval:
    """For a statistic, from its values without each row in turn: Student's t on the jackknife (Tukey 1958)."""
    from scipy.stats import t

    count = len(left_out)
    if count < LEAST_JACKKNIFED or not np.isfinite(left_out).all():
        return limits
    margin = float(t.ppf(1 - ALPHA / 2, count - 1) * math.sqrt((count - 1) * left_out.var()))
    return max(limits[0], whole - margin), min(limits[1], whole + margin)


def bootstrap(statistic: Callable[[np.ndarray], float], count: int) -> Interval | None:
    """For any statistic of some of `count` rows. Of many rows it resamples a part, and scales the spread to all."""
    size, generator = min(count, RESAMPLED_ROWS), np.random.default_rng(0)
    values = np.array([statistic(generator.integers(count, size=size)) for _ in range(RESAMPLES if count > 1 else 0)])
    values = values[np.isfinite(values)]
    if len(values) < RESAMPLES / 2:
        return None
    low, middle, high = np.quantile(values, [ALPHA / 2, 0.5, 1 - ALPHA / 2])
    whole, scale = statistic(np.arange(count)), math.sqrt(size / count)
    return float(whole + scale * (low - middle)), float(whole + scale * (high - middle))
