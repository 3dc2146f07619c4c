"""How figures are named and written, in the terminal and on pages alike."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from acclimate.evaluation.adaptation import Adaptation
    from acclimate.evaluation.comparison import Compared
    from acclimate.tasks.records import Metric

# What summaries show beside a task's metrics.
SHARES = {"confidence": "Mean confidence", "commonest": "Most predicted class"}
WITHOUT_LABELS = {
    "helped": "Measure before shipping: the adapter looks better than the base, but no label has confirmed it.",
    "unsure": "Do not ship yet: without labels, there is no telling whether the adapter is better than the base.",
    "hurt": "Do not ship: the adapter's answers fit the images worse than the base's.",
    "no-change": "Keep the base: the adapter changes next to no answer.",
}


def metric(name: str) -> "Metric":
    from acclimate.tasks import metric_named  # the command line loads this module before it needs torch
    from acclimate.tasks.records import Metric

    return Metric(SHARES[name], share=True) if name in SHARES else metric_named(name)


def title(name: str) -> str:
    return metric(name).title


def figure(name: str, value: float | None, digits: int = 1) -> str:
    if value is None:
        return "undefined"
    return f"{100 * value:.{digits}f} %" if metric(name).share else f"{value:.4g}"


def change(gain: float, unit: str) -> str:
    return f"{100 * gain:+.1f}" if unit == "points" else f"{gain:+.3g}"


def gain_in_words(gain: float, interval: Sequence[float], unit: str) -> str:
    low, high = (change(end, unit) for end in interval)
    return f"{change(gain, unit)} {unit} (95 % interval: {low} to {high})"


def advise(result: "Adaptation") -> str:
    """What to do after `adapt`."""
    if not result.after.metrics:
        return WITHOUT_LABELS[result.verdict or "unsure"]
    if (evidence := result.evidence) and evidence.gain is not None and evidence.interval:
        advice = "Confirm with `compare` on new labels, then ship" if result.verdict == "helped" else "Do not ship yet"
        return (
            f"{advice}: the cross-validated gain is {gain_in_words(evidence.gain, evidence.interval, evidence.unit)}."
        )
    name = next(iter(result.after.metrics))
    old, new = (figure(name, side.metrics[name]) for side in (result.before, result.after))
    return f"Confirm with `compare` on new labels before shipping: {title(name).lower()} went from {old} to {new}."


def leading(adapters: Sequence["Compared"]) -> "Compared":
    """The one with the largest proven gain, or failing that the largest measured one."""
    return max(adapters, key=lambda adapter: (adapter.verdict == "helped", adapter.gain))


def recommend(adapters: Sequence["Compared"], unit: str, labels: str) -> str:
    best = leading(adapters)
    gain = f"its gain over the base is {gain_in_words(best.gain, best.interval, unit)}"
    if best.verdict == "no-change":
        return f"Keep the base: '{best.domain}' is neither better nor worse on these images."
    if best.verdict != "unsure":
        return f"{'Ship' if best.verdict == 'helped' else 'Do not ship'} '{best.domain}': {gain}."
    if best.warnings:
        return f"Do not ship '{best.domain}' yet: these labels cannot show whether it helps."
    if best.more_labels is None:
        return f"Do not ship '{best.domain}' yet: {gain}, and more labels are unlikely to settle that."
    more = f"about {best.more_labels:,} more {labels}"
    return f"Do not ship '{best.domain}' yet: {gain}, and {more} would likely settle it."
