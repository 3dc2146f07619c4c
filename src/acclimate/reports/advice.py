"""What to do with an adapter, in sentences."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from acclimate.evaluation.words import figure, gain_in_words, in_sentence, metric, title

if TYPE_CHECKING:
    from acclimate.evaluation.adaptation import Adaptation
    from acclimate.evaluation.comparison import Comparison
    from acclimate.evaluation.falls import Fall

MOST_NAMED = 3  # classes, in a recommendation
NOTABLE = 0.02  # the relative shortfall from the source's metric that is reported
WEAK = 0.5  # a class's score below this is reported
LABELS_A_CLASS = 10  # labelled images that must hold a class before it is called weak
RECALIBRATED = 0.15  # the change in the gap between confidence and accuracy that is named
WITHOUT_LABELS = {
    "unsure": "Do not ship yet: without labels, there is no telling whether the adapter is better than the base.",
    "hurt": "Do not ship: the run collapsed, so the adapter predicts fewer classes than the base.",
    "no-change": "Keep the base: the adapter changes almost no predictions. If those are wrong, label a few images.",
}


def advise(result: "Adaptation") -> str:
    """Return the recommendation after an `adapt` that had no labels to measure with."""
    if not result.after.metrics:
        return WITHOUT_LABELS[result.verdict or "unsure"]
    if (evidence := result.evidence) and evidence.gain is not None and evidence.interval:
        advice = "Confirm with `compare` on new labels, then ship" if result.verdict == "helped" else "Do not ship yet"
        return f"{advice}: in cross-validation it {gain_in_words(evidence.gain, evidence.interval, evidence.unit)}."
    name = next(iter(result.after.metrics))
    old, new = (figure(name, side.metrics[name]) for side in (result.before, result.after))
    return f"Confirm with `compare` on new labels before shipping: {in_sentence(name)} went from {old} to {new}."


def ships(result: "Comparison") -> bool:
    """Whether the recommended adapter passes the user's gate, or without one the default gate."""
    return result.meets("helped") if result.met is None else result.met


def tone(result: "Comparison") -> str:
    """The verdict whose colour a page takes. Green is for an adapter that helps and has nothing against it."""
    best = result.best
    if ships(result):
        clean = best.verdict == "helped" and not best.concerns and not best.falls
        return "helped" if clean else "no-change" if best.verdict == "no-change" else "unsure"
    return "unsure" if best.verdict == "helped" else best.verdict


def recommend(result: "Comparison", labels: str) -> str:
    best = result.best
    falls = [_fall_in_words(fall, best.at_site) for fall in best.falls[:MOST_NAMED]]
    if len(best.falls) > MOST_NAMED:
        falls.append(f"So did {len(best.falls) - MOST_NAMED:,} more.")
    if best.verdict != "hurt" and not ships(result) and (objections := best.objections()):
        names = (fall.of_class or fall.metric for fall in objections[:MOST_NAMED])
        falls.append(f"To ship it despite that, add {' '.join(f'--accept-loss {name!r}' for name in names)}.")
    return " ".join([_decision(result, labels), *falls, *best.concerns])


def _decision(result: "Comparison", labels: str) -> str:
    best = result.best
    name = f"'{best.domain}'"
    gain = f"against {result.against} it {gain_in_words(best.gain, best.interval, result.unit)}"
    unmet = [asdict(floor) for floor in best.floors if not floor.met]
    if best.verdict == "no-change" and not (unmet and result.met is False):
        return f"Keep {result.against}: {name} gives the same answers on these images."
    if ships(result) and best.verdict == "helped":
        return f"Ship {name}{', but note the weaknesses that follow' if best.concerns or best.falls else ''}: {gain}."
    if ships(result):
        return f"{name} meets what you required, but is not shown to be better: {gain}."
    if best.verdict == "hurt":
        return f"Do not ship {name}: {gain}."
    if best.objections():
        return f"Do not ship {name}: {gain}, but a class or the metric got worse."
    if unmet and (best.verdict == "helped" or result.require is None):
        return f"Do not ship {name} yet: {gain}. {floors_in_words(unmet)[0]}"
    if best.warnings and best.stray + best.skipped >= best.labelled:
        return f"Do not ship {name} yet: these labels cannot show whether it helps."
    if best.more_labels is None:
        return f"Do not ship {name} yet: {gain}. These images are likely too few to settle that, so collect more."
    return f"Do not ship {name} yet: {gain}, and about {best.more_labels:,} more {labels} would likely settle it."


def _fall_in_words(fall: "Fall", at_site: bool) -> str:
    """Describe a fall in a sentence. The scores are quoted only if they come from a random sample of the site."""
    score = in_sentence(fall.metric).removeprefix("mean ")
    subject = title(fall.metric) if fall.of_class is None else f"The {score} of '{fall.of_class}'"
    values = f", from {figure(fall.metric, fall.before)} to {figure(fall.metric, fall.after)}" if at_site else ""
    return f"{subject} clearly got worse{values}."


def shortfalls(name: str, value: float | None, at_source: float | None, classes: Mapping[str, float]) -> list[str]:
    """Return sentences on a metric that is notably worse than at the source, and on a very weak class."""
    if value is None:
        return []
    sentences = []
    sign = metric(name).sign
    if at_source is not None and sign * (at_source - value) > NOTABLE * abs(at_source):
        sentences.append(
            f"{title(name)} at the site is {figure(name, value)}, against {figure(name, at_source)} at the source."
        )
    if classes and metric(name).share:
        weakest = min(classes, key=classes.__getitem__)
        if classes[weakest] < min(WEAK, value):
            sentences.append(f"'{weakest}' reaches only {figure(name, classes[weakest])}.")
    return sentences


def calibration_in_words(adapter: Mapping[str, Any]) -> list[str]:
    """Name a large change in calibration, from the fields of a `Compared`."""
    if not adapter["confidence"] or not adapter["labelled"]:
        return []
    old, new = adapter["confidence"]
    if abs(new - old - adapter["gain"]) < RECALIBRATED:
        return []
    return [
        f"Calibration changed: accuracy changed by {100 * adapter['gain']:+.0f} points, but the mean confidence by "
        f"{round(100 * (new - old)):+} points, to {100 * new:.0f} %. "
        "If you apply a threshold to the confidence, set it again."
    ]


def _floor_in_words(floor: Mapping[str, Any]) -> str:
    """Describe a `Floor`, given as a dictionary, in a sentence."""
    name = floor["metric"]
    if floor["of_class"] is None:
        side = "at most" if metric(name).lower_is_better else "at least"
        wanted = f"{title(name)} of {side} {figure(name, floor['required'])}"
    elif floor["of_class"]:
        wanted = f"A loss of at most {figure(name, floor['required'])} for '{floor['of_class']}'"
    else:
        wanted = "A limit on each class's loss"
    if floor["met"]:
        return f"{wanted} is met."
    if floor["value"] is None:
        return f"{wanted} could not be measured. It needs labels for a random sample of all images: `label --random`."
    worst = "anything" if floor["worst"] is None else figure(name, floor["worst"])
    return f"{wanted} is not proven: the estimate is {figure(name, floor['value'])}, but it could be {worst}."


def floors_in_words(floors: Sequence[Mapping[str, Any]]) -> list[str]:
    """Describe every metric floor, and only the worst class floors, as there may be a thousand."""
    sentences = [_floor_in_words(floor) for floor in floors if floor["of_class"] is None]
    classes = [floor for floor in floors if floor["of_class"] is not None]
    missed = sorted((floor for floor in classes if not floor["met"]), key=lambda floor: -(floor["value"] or 0))
    sentences += map(_floor_in_words, missed[:MOST_NAMED])
    if len(missed) > MOST_NAMED:
        sentences.append(f"Nor is it proven for {len(missed) - MOST_NAMED:,} more classes.")
    if classes and not missed:
        limit = figure(classes[0]["metric"], classes[0]["required"])
        sentences.append(f"A loss of at most {limit} is met for each labelled class.")
    return sentences


def notes_on(adapter: Mapping[str, Any]) -> list[str]:
    """Return the warnings, concerns and notes on calibration and floors of a `Compared`, given as a dictionary."""
    calibration = calibration_in_words(adapter)
    return [*adapter["warnings"], *adapter["concerns"], *calibration, *floors_in_words(adapter["floors"])]
