"""`compare`: the base and its adapters side by side, on labels."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from acclimate.data.loading import Data
from acclimate.data.sheets import HOW_TO_CONFIRM, sample_in
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.evaluation import floors
from acclimate.evaluation.adaptation import Adaptation
from acclimate.evaluation.baseline import Against, Baseline
from acclimate.evaluation.comparison import Compared, Comparison, Gate, Requirement, leading
from acclimate.evaluation.details import galleries, identity_of, informative_cases
from acclimate.evaluation.falls import clear_falls
from acclimate.evaluation.gain import LOW_ALPHA, Gain, Trial, measure_gain
from acclimate.evaluation.intervals import ALPHA
from acclimate.evaluation.measurements import Measurements, Selection, SiteTrial
from acclimate.evaluation.misreadings import stop_if_misread
from acclimate.evaluation.sampling import RESERVED, draw_digest
from acclimate.evaluation.scores import Scores, confused_classes, labels_per_class, per_class
from acclimate.evaluation.tries import alpha_of_try, number_of_try
from acclimate.evaluation.units import Order
from acclimate.model import Adaptable, formats
from acclimate.reports import advice
from acclimate.reports.labelling.sheet import read_answers
from acclimate.reports.labelling.spelling import Spelling
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike
from acclimate.support.outputs import PAGE
from acclimate.support.rows import select
from acclimate.tasks import scores


def compare(
    model: Adaptable,
    data: Any,
    domains: Sequence[str] | str | None = None,
    *,
    require: Requirement | None = None,
    margin: float = 0.0,
    minimum: Mapping[str, float] | None = None,
    max_class_loss: float | None = None,
    accept_loss: Sequence[str] = (),
    against: Against = None,
    group: str | None = None,
    random: bool = False,
    report: PathLike | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> Comparison:
    """Measure what adapters gain over the base at a site, with intervals, and recommend one or none.

    Args:
        data: The site's images. Only those that `label` chose need labels.
        domains: The adapters to compare with the base. The default is all of them.
        require: "helped" or "no-harm". The result's `met` says whether that and the floors are shown.
        margin: The loss that "no-harm" allows, where 0.01 is one point.
        minimum: Floors for metrics, such as `{"accuracy": 0.9}`.
        max_class_loss: The most that any class may lose, as a share.
        accept_loss: Classes or metrics that may clearly fall without shutting the gate.
        against: What to measure the gain over, in place of the base: a domain, an adapter's file, or another model.
        group: A regular expression that finds a patient or camera in each image's name. Each group then counts once.
        random: Whether you vouch that the labelled images are a random sample of the site.
        report: An HTML file to write.

    Example:
        >>> acclimate.compare(model, acclimate.Data("photos/field", labels="labels.csv")).recommendation
    """
    runtime = Runtime.choose(device, precision)
    names = [name for name in model.adapted(domains) if name != against]
    if not names:
        raise InputError("There is nothing to compare the base with. Give an adapter.")
    gate = Gate(require, margin, minimum or {}, max_class_loss, accept_loss)
    gate.check(model)
    model.check_base(names)
    if report is not None:
        PAGE.check(report)

    baseline = Baseline.of(model, against, data, seed)
    sheet = _sheet_of_answers(model, data)
    images = load_inputs(model, data, labelled=False if sheet else None, seed=seed, split="test")
    answers = None if sheet is None else read_answers(sheet, Spelling.yes_or_no())
    if answers is not None:
        images = replace(images, label_file=sheet, drawn=sample_in(answers))
    stop_if_misread(model, images, runtime)
    if random and images.drawn.kind != "random":
        raise InputError("These images were chosen by `label`, not by you at random. Leave out --random.")
    measured = Measurements(model, names, baseline, images, answers, Selection(random, group, seed), runtime)
    result = judge(measured, gate)
    if report is not None:
        write_report(report, measured, result)
    return result


def judge(measured: Measurements, gate: Gate) -> Comparison:
    """Return every adapter's gain and scores, and the gate's decision on the best of them."""
    model, images, task = measured.model, measured.images, measured.model.task
    known = images.known.numpy()
    shown = confused_classes(task, list(measured.results.stats.values())) if known.any() else []
    adapters = [_compared(measured, name, gate, shown) for name in measured.trials]
    best = leading(adapters, gate, task.gain_scale.unit)

    truthful = known & ~measured.predicted & measured.for_measuring
    labelled = np.any([trial.trusted for trial in measured.trials.values()], 0) if measured.answered else truthful
    base = select(measured.results.stats[SOURCE], torch.from_numpy(np.flatnonzero(truthful[known])))
    sample = "random" if images.drawn.kind == "two-part" else images.drawn.kind
    if sample == "random" and not measured.selection.random and any(adapter.stray for adapter in adapters):
        sample = "chosen"
    result = Comparison(
        task=task.name,
        images=len(images),
        units=int(measured.clusters.max()) + 1,
        labelled=int(labelled.sum()),
        sample=sample,
        classes=[model.classes[position] for position in shown],
        against=measured.baseline.name,
        base=Scores.of(task, base, shown) if truthful.any() else None,
        adapters=adapters,
        identity=identity_of(model, images),
        unit=task.gain_scale.unit,
        pooled=task.gain_scale.pooled,
        require=gate.require,
        margin=gate.margin,
        recommended=best.domain,
        met=best.passes(gate.require, gate.margin, task.gain_scale.unit) if gate.decides else None,
    )
    return replace(result, recommendation=advice.recommend(result, task.gain_scale.labels))


def write_report(path: PathLike, measured: Measurements, result: Comparison, made: Adaptation | None = None) -> None:
    """Write the comparison's HTML report. With `made`, it also shows how `adapt` chose the adapter."""
    from acclimate.reports.pages import write_comparison

    model, name, seed = measured.model, result.recommended, measured.selection.seed
    cases = {}
    if result.best.scores:
        trial = measured.trials[name]
        cases = informative_cases(model.task, *trial.stats(trial.labelled), torch.from_numpy(trial.labelled))
    pictures = galleries(measured.baseline, model, name, measured.images, cases, measured.runtime, seed)
    write_comparison(path, result, pictures, made)


def _sheet_of_answers(model: Adaptable, data: Any) -> Path | None:
    """Return the label file if it is a table of answers about disputed boxes, or else None."""
    labels = data.labels if isinstance(data, Data) and model.task.annotations.labelling else None
    return Path(labels) if labels and Path(labels).suffix.lower() in (".csv", ".tsv") else None


def _compared(measured: Measurements, name: str, gate: Gate, shown: list[int]) -> Compared:
    model, trial = measured.model, measured.trials[name]
    number = _number_of_try(measured, name)
    # The best of several is recommended. So the chances that their intervals lie too high must add up to α at most.
    alpha = alpha_of_try(number) if number else ALPHA * min(1, 1 / (LOW_ALPHA * len(measured.trials)))
    gain = measure_gain(trial, alpha)
    if gain.verdict == "no-change" and _is_the_baseline(measured, name):
        gain = replace(gain, interval=(0.0, 0.0))
    falls = clear_falls(trial, trial.predictions, model.classes)
    confidences = measured.results.confidences
    warnings = _warnings(measured, name, trial, gain)
    if number > 1:
        warnings.append(
            f"This is adapter number {number} to be measured on these labels. Its interval is wider, because the "
            "best of many adapters looks better than it is."
        )
    return Compared(
        **asdict(gain),
        **_scores(measured, trial, gate, shown),
        domain=name,
        digest=model.digest(name)[:12],
        left_out=int(trial.left_out.sum()),
        confidence=tuple(float(confidences[side].mean()) for side in (SOURCE, name) if confidences),
        falls=[replace(fall, accepted=gate.accepts(fall)) for fall in falls],
        warnings=warnings,
    )


def _is_the_baseline(measured: Measurements, name: str) -> bool:
    """Whether the adapter's folded weights equal the baseline's, so that the two agree on any image."""
    other = measured.baseline
    return formats.fingerprint(measured.model.fold(name)) == formats.fingerprint(other.model.fold(other.domain))


def _number_of_try(measured: Measurements, name: str) -> int:
    """Return the adapter's number among those tried on these measuring images, or 0 if none are reserved."""
    images = measured.images
    if not images.measuring and RESERVED not in measured.model.domain(name).training:
        return 0
    top = Order.of(images.items, measured.units, measured.for_measuring, measured.order_seed).images
    return number_of_try(images[torch.from_numpy(top)], measured.model.digest(name))


def _warnings(measured: Measurements, name: str, trial: SiteTrial, gain: Gain) -> list[str]:
    model, images = measured.model, measured.images
    warnings = []
    learnt = int((trial.left_out & images.known.numpy() & measured.for_measuring).sum())
    if learnt and not (gain.labelled and RESERVED in model.domain(name).training):
        warnings.append(
            f"Left out {learnt:,} labelled images: the adapter was trained on these labels, or on images that look "
            "the same."
        )
    if predicted := int(measured.predicted.sum()):
        warnings.append(f"{predicted:,} labels are acclimate's own predictions, and do not count. {HOW_TO_CONFIRM}")
    if gain.stray + gain.skipped > max(2, gain.labelled / 4) and gain.stray + gain.labelled:
        cause = "Label from the top of the sheet, in its own order, and give `label` and `compare` the same --group."
        if images.drawn.kind == "random":
            cause = "If you drew these images at random yourself, say so with --random."
        elif images.drawn.kind == "varied":
            cause = "These were chosen to train on."
        elif images.drawn.adapters and draw_digest(model, name, images.items) not in images.drawn.adapters:
            cause = "These were drawn for other adapters or images."
        warnings.append(
            f"The {gain.stray + gain.labelled:,} labels skip some images of the random sample. Skipped images count "
            f"as worst cases, which widens the interval. {cause}"
        )
    if warnings and gain.verdict == "unsure":
        warnings[-1] += f" {model.task.gain_scale.remedy}"
    if gain.verdict == "unsure" and trial.by_cluster and len(trial.by_cluster[0].order) < 0.8 * len(trial.order):
        warnings.append(
            f"The images come from only {len(trial.by_cluster[0].order):,} videos or scenes that did not train the "
            "adapter, which widens the interval. If each image shows a separate item, say so with --group '.+'."
        )
    if measured.answered:
        warnings.append("mAP was not measured, because only the disputed boxes were labelled.")
    return warnings


def _scores(measured: Measurements, trial: Trial, gate: Gate, shown: list[int]) -> dict[str, Any]:
    """Return the fields of `Compared` that need full labels, and not just answers about disputed boxes."""
    model, images, task = measured.model, measured.images, measured.model.task
    trial = replace(trial, trusted=trial.trusted & images.known.numpy())  # answers about disputes give no metric
    found = floors.floors_of(trial, images, gate.minimum, gate.max_class_loss)
    if not trial.trusted.any():
        return {"base": None, "scores": None, "at_site": False, "per_class": {}, "floors": found, "concerns": []}
    stats = trial.stats(np.flatnonzero(trial.trusted))
    before, after = (Scores.of(task, side, shown) for side in stats)
    concerns = []
    if at_site := floors.site_stats(trial):
        name, value = next(iter(scores(task, at_site).items()))
        at_source = model.domain(SOURCE).training.get("held_out", {}).get("metrics", {}).get(name)
        counts = labels_per_class(task, at_site, images[torch.from_numpy(trial.run[0].images)])
        by_class = task.scoring.per_class(at_site)
        judged = {model.classes[k]: score for k, score in by_class.items() if counts[k] >= advice.LABELS_A_CLASS}
        concerns = advice.shortfalls(name, value, at_source, judged)
    return {
        "base": before,
        "scores": after,
        "at_site": at_site is not None,
        "per_class": per_class(task, *stats, images[torch.from_numpy(trial.trusted)]),
        "floors": found,
        "concerns": concerns,
    }
