"""How figures are named and written, in the terminal and on pages alike."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from acclimate.support.errors import listing

if TYPE_CHECKING:
    from acclimate.evaluation.adaptation import Adaptation
    from acclimate.evaluation.comparison import Compared
    from acclimate.tasks.records import Metric

MOST_NAMED = 3  # classes, in a recommendation
NOTABLE = 0.02  # of the source's figure, to fall short by
WEAK = 0.5  # a class's figure
WITHOUT_LABELS = {
    "unsure": "Do not ship yet: without labels, there is no telling whether the adapter is better than the base.",
    "hurt": "Do not ship: the run collapsed onto fewer classes.",
    "no-change": "Keep the base: the adapter changes next to no answer. If the base is wrong here, label a few images.",
}


def metric(name: str) -> "Metric":
    from acclimate.tasks import metric_named  # the command line loads this module before it needs torch

    return metric_named(name)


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


def teacher_in_words(trial: Mapping[str, Any]) -> str:
    """Of a `TeacherTrial` as a dictionary."""
    outcome = f"was passed over: {trial['objection']}" if trial["objection"] else "labelled the images"
    sentence = f"The teacher {trial['name']} {outcome}."
    if trial["tested_on"] is None:
        return sentence
    score, base = (figure(trial["metric"], trial[side]) for side in ("score", "base"))
    images = f"{trial['images']:,} labelled {trial['tested_on']} images"
    return f"{sentence} {title(trial['metric'])} on {images}: {score} for the teacher, {base} for the base."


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


def falls(name: str, classes: Mapping[str, Mapping[str, Any]], at_site: bool) -> list[str]:
    """Of the classes that clearly fell. Their figures are quoted if the labels are a random sample of the site."""
    sentences = []
    for label, row in list(classes.items())[:MOST_NAMED]:
        if at_site or "broken" not in row:
            how = f"from {figure(name, row['before'])} to {figure(name, row['after'])}"
        else:
            how = f"with {row['broken']:,} labelled images broken and {row['fixed']:,} fixed"
        sentences.append(f"'{label}' clearly got worse, {how}.")
    if len(classes) > MOST_NAMED:
        sentences.append(f"So did {len(classes) - MOST_NAMED:,} more.")
    return sentences


def shortfalls(name: str, value: float | None, at_source: float | None, classes: Mapping[str, float]) -> list[str]:
    """How far the adapted site stays behind the source, and a class that lags far behind the others."""
    if value is None:
        return []
    sentences = []
    sign = -1 if metric(name).lower_is_better else 1
    if at_source is not None and sign * (at_source - value) > NOTABLE * abs(at_source):
        sentences.append(
            f"{title(name)} at the site is {figure(name, value)}, against {figure(name, at_source)} at the source."
        )
    if classes and metric(name).share:
        weakest = min(classes, key=classes.__getitem__)
        if classes[weakest] < min(WEAK, value):
            sentences.append(f"'{weakest}' reaches only {figure(name, classes[weakest])}.")
    return sentences


def floor_in_words(floor: Mapping[str, Any]) -> str:
    """From the fields of a `Floor`."""
    name = floor["metric"]
    if floor["of_class"] is None:
        side = "at most" if metric(name).lower_is_better else "at least"
        wanted = f"{title(name)} of {side} {figure(name, floor['required'])}"
    elif floor["of_class"]:
        wanted = f"A loss of at most {figure(name, floor['required'])} for '{floor['of_class']}'"
    else:
        wanted = "A limit on each class's loss"
    if floor["met"]:
        return f"{wanted} is shown."
    if floor["value"] is None:
        return f"{wanted} is not shown: that takes labels for a random sample of all images, also where the two agree."
    worst = "anything" if floor["worst"] is None else figure(name, floor["worst"])
    return f"{wanted} is not shown: the labels give {figure(name, floor['value'])}, and allow {worst}."


def floors_in_words(floors: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each floor on a metric, and of the classes only the worst, as there may be a thousand."""
    sentences = [floor_in_words(floor) for floor in floors if floor["of_class"] is None]
    classes = [floor for floor in floors if floor["of_class"] is not None]
    missed = sorted((floor for floor in classes if not floor["met"]), key=lambda floor: -(floor["value"] or 0))
    sentences += map(floor_in_words, missed[:MOST_NAMED])
    if len(missed) > MOST_NAMED:
        sentences.append(f"Nor is it for {len(missed) - MOST_NAMED:,} more classes.")
    if classes and not missed:
        limit = figure(classes[0]["metric"], classes[0]["required"])
        sentences.append(f"A loss of at most {limit} is shown for each labelled class.")
    return sentences


def notes_on(adapter: Mapping[str, Any]) -> list[str]:
    """From the fields of a `Compared`."""
    return [*adapter["warnings"], *adapter["concerns"], *floors_in_words(adapter["floors"])]


def keeps_floors(adapter: "Compared") -> bool:
    return all(floor.met for floor in adapter.floors)


def leading(adapters: Sequence["Compared"]) -> "Compared":
    """The one with the largest gain among those that can ship, or failing that among the nearest to it."""
    return max(adapters, key=lambda adapter: (adapter.verdict == "helped", keeps_floors(adapter), adapter.gain))


def tone(adapter: "Compared") -> str:
    """The verdict whose colour a page takes. Green is for an adapter with nothing against it."""
    if adapter.verdict == "helped" and (adapter.concerns or not keeps_floors(adapter)):
        return "unsure"
    return adapter.verdict


def recommend(adapters: Sequence["Compared"], unit: str, labels: str) -> str:
    best = leading(adapters)
    return " ".join([_decision(best, unit, labels), *best.concerns])


def _decision(best: "Compared", unit: str, labels: str) -> str:
    name = best.domain
    gain = f"its gain over the base is {gain_in_words(best.gain, best.interval, unit)}"
    if best.verdict == "no-change":
        return f"Keep the base: '{name}' is neither better nor worse on these images."
    if best.verdict == "hurt":
        return f"Do not ship '{name}': {gain}."
    if best.verdict == "helped" and not keeps_floors(best):
        missed = floors_in_words([vars(floor) for floor in best.floors if not floor.met])
        return f"Do not ship '{name}' yet: {gain}, but it misses a floor. {missed[0]}"
    if best.verdict == "helped":
        return f"Ship '{name}'{', if you accept what follows' if best.concerns else ''}: {gain}."
    if best.warnings and best.stray + best.skipped >= best.labelled:
        return f"Do not ship '{name}' yet: these labels cannot show whether it helps."
    if best.more_labels is None:
        return f"Do not ship '{name}' yet: {gain}, and these images are likely too few to settle that."
    return f"Do not ship '{name}' yet: {gain}, and about {best.more_labels:,} more {labels} would likely settle it."


def plain(value: object) -> str:
    """A reading's JSON value."""
    if isinstance(value, Mapping):
        return listing(f"{name}: {plain(entry)}" for name, entry in value.items())
    if isinstance(value, list | tuple):
        return listing(map(plain, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.6g}"
    return "none" if value is None else str(value)
