"""How figures are named and written, in the terminal and on pages alike."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from acclimate.tasks.records import Metric


def metric(name: str) -> "Metric":
    from acclimate.tasks import metric_named  # the command line loads this module before it needs torch

    return metric_named(name)


def title(name: str) -> str:
    return metric(name).title


def figure(name: str, value: float | None, digits: int = 1) -> str:
    if value is None:
        return "undefined"
    return f"{100 * value:.{digits}f} %" if metric(name).share else f"{value:.4g}"


def metric_rows(metrics: Mapping[str, float | None]) -> dict[str, str]:
    return {title(name): figure(name, value) for name, value in metrics.items()}


def before_and_after(name: str, before: float | None, after: float | None) -> str:
    return f"{figure(name, before)} before, {figure(name, after)} after"


def in_sentence(name: str) -> str:
    """A metric's title within a sentence. An abbreviation keeps its capitals."""
    first, space, rest = title(name).partition(" ")
    return f"{first.lower() if first[1:].islower() else first}{space}{rest}"


def change(gain: float, unit: str) -> str:
    """A gain as a signed number of points, or else as the fall or rise of an error."""
    if unit == "points":
        return f"{100 * gain:+.1f}" if abs(gain) >= 0.0005 or not gain else f"{100 * gain:+.1g}"
    better, worse = ("fewer", "more") if unit.startswith("errors") else ("lower", "higher")
    return f"{abs(gain):.{2 if unit.startswith('errors') and abs(gain) < 10 else 3}g} {better if gain >= 0 else worse}"


def gain_in_words(gain: float, interval: Sequence[float], unit: str) -> str:
    """The predicate of a sentence about an adapter, such as "makes 5.3 fewer errors per photo"."""
    within = f"(95 % interval: {' to '.join(change(end, unit) for end in interval)})"
    if unit == "points":
        return f"{'gains' if gain >= 0 else 'loses'} {change(gain, unit)[1:]} points {within}"
    return f"{'makes' if unit.startswith('errors') else 'has a'} {change(gain, unit)} {unit} {within}"


def teacher_in_words(trial: Mapping[str, Any]) -> str:
    """Describe a `TeacherTrial`, given as a dictionary, in one or two sentences."""
    outcome = f"was not used, because {trial['objection']}" if trial["objection"] else "labelled the images"
    sentence = f"The teacher {trial['name']} {outcome}."
    if trial["tested_on"] is None:
        return sentence
    score, base = (figure(trial["metric"], trial[side]) for side in ("score", "base"))
    images = f"{trial['images']:,} labelled {trial['tested_on']} images"
    return f"{sentence} {title(trial['metric'])} on {images}: {score} for the teacher, {base} for the base."
