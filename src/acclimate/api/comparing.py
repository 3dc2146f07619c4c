"""`compare`: the base and its adapters side by side, on labels."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from acclimate.data.images import Images
from acclimate.data.loading import Data
from acclimate.engine.inference import side_by_side
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.evaluation import asking, floors
from acclimate.evaluation.comparison import Compared, Comparison
from acclimate.evaluation.details import galleries, identity_of, telling_cases
from acclimate.evaluation.gain import LOW_ALPHA, Gain, Trial, measure_gain
from acclimate.evaluation.intervals import ALPHA
from acclimate.evaluation.misreadings import stop_if_mispaired, stop_if_misread
from acclimate.evaluation.sampling import draw_digest, order_seed, sample_of, telling
from acclimate.evaluation.scores import Scores, confused_classes, per_class
from acclimate.evaluation.truth import HOW_TO_CONFIRM, echoes, provenance
from acclimate.evaluation.units import Order, units_of
from acclimate.model import Adaptable, formats
from acclimate.reports import words
from acclimate.reports.labelling.sheet import read_answers
from acclimate.reports.labelling.spelling import Spelling
from acclimate.summaries.memory import memories_in, recognise
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike, check_writable
from acclimate.support.rows import Stats, select
from acclimate.tasks import scores

NEARLY_ALL = 0.9  # of the labels, from which whole groups are scored


def compare(
    model: Adaptable,
    data: Any,
    domains: Sequence[str] | str | None = None,
    *,
    minimum: Mapping[str, float] | None = None,
    max_class_loss: float | None = None,
    group: str | None = None,
    random: bool = False,
    report: PathLike | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> Comparison:
    """Measure what each of the `domains`, by default all added ones, gains over the source at the site of `data`.

    Only the images that `label` chose need labels. With `random`, you vouch that yours are a random sample instead.
    `minimum` has floors for metrics, and `max_class_loss` is the most that any class may lose. `group` is a regular
    expression that finds a patient, video or camera in each image's name. `report` is an HTML file to write.
    """
    runtime = Runtime.choose(device, precision)
    names = model.adapted(domains)
    task = model.task
    if not names:
        raise InputError("There is nothing to compare the base with. Give an adapter.")
    floors.check_floors(task, minimum or {}, max_class_loss)
    model.check_base(names)
    if report is not None:
        check_writable(report)
    sheet = _sheet_of_answers(model, data)
    images = load_inputs(model, data, labelled=False if sheet else None, seed=seed, split="test")
    images = replace(images, label_file=sheet or images.label_file)
    stop_if_misread(model, images, runtime)
    sample = sample_of(images)
    if random and sample.kind != "random":
        raise InputError("`label` chose these images, so they are no random sample of all. Leave out --random.")
    units = units_of(images, group, model.preprocessing is not None)
    answered: dict[str, np.ndarray] = {}
    if sheet:
        stats: dict[str, Stats] = {name: {} for name in (SOURCE, *names)}
        answered, bounds = _answered(model, names, images, sheet, runtime, seed)
    else:
        stats, bounds = side_by_side(model, names, images, runtime, seed)
    known = images.known.numpy()
    if not known.any() and not sheet and any(bound.any() for bound in bounds.values()):
        raise InputError(f"{images.name} has no labels. {task.gain_scale.remedy}")
    if known.all() or random:  # otherwise the labels may be of the base's mistakes only
        stop_if_mispaired(model, images, stats[SOURCE])
    predicted, confirmed = provenance(images)
    if known.any() and any(echoes(task, side) for side in stats.values()):
        predicted |= known & ~confirmed
    truthful = known & ~predicted

    # The best of several is recommended. So the chances that their intervals lie too high must add up to α at most.
    alpha = ALPHA * min(1, 1 / (LOW_ALPHA * len(names)))
    shown = confused_classes(task, list(stats.values())) if known.any() else []
    trials = {}
    adapters = []
    for name in names:
        learnt, telltale = recognise(memories_in(model.domain(name).training), images)
        changes = bounds[name].double().numpy()
        judged = np.isfinite(answered[name]) & (changes > 0) if sheet else known
        left_out = np.isin(units, units[learnt])
        if (telltale & judged).any():
            left_out |= judged
        trusted = judged & ~predicted & ~left_out
        needed = telling(task, changes) & ~left_out
        whole = group is not None and (random or (trusted & needed).sum() >= NEARLY_ALL * needed.sum())
        drawn_with = sample.seed if sample.kind == "disagreements" else order_seed(model, names, seed)
        order = Order.of(images.items, units, ~left_out & (known | (not random)), drawn_with, whole)
        trials[name] = trial = Trial(
            task, stats[SOURCE], stats[name], known, trusted, changes, order, answered.get(name)
        )
        gain = measure_gain(trial, alpha)
        if gain.verdict == "no-change" and formats.fingerprint(model.fold(name)) == formats.fingerprint(model.net):
            gain = replace(gain, interval=(0.0, 0.0))  # it is the base, on any image
        drawn_for_it = draw_digest(model, name, images.items) in sample.adapters
        warnings = _warnings(gain, int((left_out & judged).sum()), int(predicted.sum()), sample.kind, drawn_for_it)
        if warnings and gain.verdict == "unsure":
            warnings[-1] += f" {task.gain_scale.remedy}"
        # Answers about disputes say nothing of any metric.
        found = _findings(model, images, replace(trial, trusted=trusted & known), shown, minimum or {}, max_class_loss)
        digest = model.digest(name)[:12]
        adapters.append(
            Compared(
                **asdict(gain), **found, domain=name, digest=digest, left_out=int(left_out.sum()), warnings=warnings
            )
        )

    base = select(stats[SOURCE], torch.from_numpy(np.flatnonzero(truthful[known])))
    chosen = sample.kind == "random" and not random and any(adapter.stray for adapter in adapters)
    result = Comparison(
        task=task.name,
        images=len(images),
        units=int(units.max()) + 1,
        labelled=int(np.any([trial.trusted for trial in trials.values()], 0).sum() if sheet else truthful.sum()),
        sample="chosen" if chosen else sample.kind,
        classes=[model.classes[position] for position in shown],
        base=Scores.of(task, base, shown) if truthful.any() else None,
        adapters=adapters,
        recommendation=words.recommend(adapters, task.gain_scale.unit, task.gain_scale.labels),
        identity=identity_of(model, images),
        unit=task.gain_scale.unit,
        pooled=task.gain_scale.pooled,
    )
    if report is not None:
        from acclimate.reports.pages import write_comparison

        best = words.leading(adapters)
        trial = trials[best.domain]
        cases = {}
        if best.scores:
            positions = trial.order.images[trial.trusted[trial.order.images]]
            cases = telling_cases(task, *trial.stats(positions), torch.from_numpy(positions))
        write_comparison(report, result, galleries(model, best.domain, images, cases, runtime, seed))
    return result


def _sheet_of_answers(model: Adaptable, data: Any) -> Path | None:
    """For a task whose labels are never typed, a table can only hold answers to its questions."""
    labels = data.labels if isinstance(data, Data) and model.task.annotations.labelling else None
    return Path(labels) if labels and Path(labels).suffix.lower() in (".csv", ".tsv") else None


def _answered(
    model: Adaptable, names: Sequence[str], images: Images, sheet: Path, runtime: Runtime, seed: int
) -> tuple[dict[str, np.ndarray], dict[str, torch.Tensor]]:
    """For each domain, each image's gain and its bound."""
    answers = {row.item: row.label for row in read_answers(sheet, Spelling.yes_or_no()) if row.item}
    asked = asking.questions_for(model, names, images, runtime, seed)
    gains = {name: asking.answered_gains(asked[name], images.items, answers, str(sheet)) for name in names}
    return gains, {name: torch.from_numpy(asking.counts_of(asked[name])) for name in names}


def _warnings(gain: Gain, learnt: int, predicted: int, kind: str, drawn_for_it: bool) -> list[str]:
    warnings = []
    if learnt:
        warnings.append(
            f"Left out {learnt:,} labelled images: the adapter was trained on these labels, or on images that cannot "
            "be told from them."
        )
    if predicted:
        warnings.append(f"{predicted:,} labels are acclimate's own predictions, and do not count. {HOW_TO_CONFIRM}")
    if gain.stray + gain.skipped > max(2, gain.labelled / 4) and gain.stray + gain.labelled:
        cause = "Label from the top of the sheet, in its own order, and give `label` and `compare` the same --group."
        if kind == "random":
            cause = "If you drew these images at random yourself, say so with --random."
        elif kind == "varied":
            cause = "These were chosen to train on."
        elif not drawn_for_it:
            cause = "These were drawn for other adapters or images."
        count = gain.stray + gain.labelled
        warnings.append(
            f"The {count:,} labels leave gaps in the random order, and each gap counts against any claim. {cause}"
        )
    return warnings


def _findings(
    model: Adaptable,
    images: Images,
    trial: Trial,
    shown: list[int],
    minimum: Mapping[str, float],
    max_class_loss: float | None,
) -> dict[str, Any]:
    """The fields of `Compared` that look beyond the gain."""
    task = model.task
    labels = images.labels.numpy() if images.labelled().by_class else None
    found = [floors.metric_floor(trial, name, value) for name, value in minimum.items()]
    if max_class_loss is not None:
        found += floors.class_floors(trial, labels, model.classes, max_class_loss)
    if not trial.trusted.any():
        return {"base": None, "scores": None, "per_class": {}, "floors": found, "concerns": []}
    before, after = trial.stats(np.flatnonzero(trial.trusted))
    table = per_class(task, before, after, images[torch.from_numpy(trial.trusted)])
    leading = next(iter(scores(task, after)))
    fallen = [model.classes[position] for position in floors.fallen_classes(trial, labels)]
    at_site = floors.site_stats(trial)
    concerns = words.falls(leading, {name: table[name] for name in fallen}, at_site is not None)
    if at_site is not None:
        at_source = model.domain(SOURCE).training.get("held_out", {}).get("metrics", {}).get(leading)
        by_class = {model.classes[position]: value for position, value in task.scoring.per_class(at_site).items()}
        concerns += words.shortfalls(leading, scores(task, at_site)[leading], at_source, by_class)
    return {
        "base": Scores.of(task, before, shown),
        "scores": Scores.of(task, after, shown),
        "per_class": table,
        "floors": found,
        "concerns": concerns,
    }
