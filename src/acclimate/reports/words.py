"""How figures are named and written, in the terminal and on pages alike."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from acclimate.evaluation.comparison import Compared

SHARES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "mean_average_precision": "Mean average precision",
    "f1": "F1",
    "mean_iou": "Mean IoU",
    "pixel_accuracy": "Pixel accuracy",
    "confidence": "Mean confidence",
    "commonest": "Most predicted class",
}
NUMBERS = {"auroc": "AUROC", "mae": "MAE", "rmse": "RMSE"}


def title(metric: str) -> str:
    return (SHARES | NUMBERS).get(metric, metric)


def figure(metric: str, value: float | None, digits: int = 1) -> str:
    if value is None:
        return "undefined"
    return f"{100 * value:.{digits}f} %" if metric in SHARES else f"{value:.4g}"


def change(gain: float, in_points: bool) -> str:
    return f"{100 * gain:+.1f}" if in_points else f"{gain:+.3g}"


def gain_in_words(gain: float, interval: Sequence[float], in_points: bool) -> str:
    low, high = (change(end, in_points) for end in interval)
    unit = "points" if in_points else "in the mean error's units"
    return f"{change(gain, in_points)} {unit} (95 % interval: {low} to {high})"


def leading(adapters: Sequence["Compared"]) -> "Compared":
    """The one with the largest proven gain, or failing that the largest measured one."""
    return max(adapters, key=lambda adapter: (adapter.verdict == "helped", adapter.gain))


def recommend(adapters: Sequence["Compared"], in_points: bool, unit: str = "labelled disagreements") -> str:
    best = leading(adapters)
    gain = f"its gain over the base is {gain_in_words(best.gain, best.interval, in_points)}"
    if best.verdict == "no-change":
        return f"Keep the base: '{best.domain}' is neither better nor worse on these images."
    if best.verdict != "unsure":
        return f"{'Ship' if best.verdict == 'helped' else 'Do not ship'} '{best.domain}': {gain}."
    if best.warnings:
        return f"Do not ship '{best.domain}' yet: these labels cannot show whether it helps."
    if best.more_labels is None:
        return f"Do not ship '{best.domain}' yet: {gain}, and more labels are unlikely to settle that."
    more = f"about {best.more_labels:,} more {unit}"
    return f"Do not ship '{best.domain}' yet: {gain}, and {more} would likely settle it."
