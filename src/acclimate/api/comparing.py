"""`compare`: the base and its adapters side by side, on labels."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from acclimate.data.images import Images
from acclimate.data.loading import Data
from acclimate.engine.inference import side_by_side
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.evaluation import disputes, floors
from acclimate.evaluation.comparison import Compared, Comparison
from acclimate.evaluation.details import galleries, identity_of, informative_cases
from acclimate.evaluation.gain import LOW_ALPHA, Gain, Trial, measure_gain
from acclimate.evaluation.intervals import ALPHA
from acclimate.evaluation.misreadings import stop_if_mispaired, stop_if_misread
from acclimate.evaluation.sampling import Sample, draw_digest, informative, order_seed, sample_of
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


@dataclass(frozen=True)
class Scored:
    """The base's and the adapters' results at a site, and what is known about its labels."""

    images: Images
    sample: Sample
    units: np.ndarray  # each image's scene or group
    stats: dict[str, Stats]  # by domain, of the labelled images
    bounds: dict[str, torch.Tensor]  # by adapter: the most that each image's error can have changed
    answered: dict[str, np.ndarray]  # by adapter: each image's gain, if the labels are answers about disputed boxes
    predicted: np.ndarray  # which labels are acclimate's own predictions

    @property
    def known(self) -> np.ndarray:
        return self.images.known.numpy()


class Selection(NamedTuple):
    """How the user says that images were chosen and grouped, and the seed of `label`'s order."""

    random: bool
    group: str | None
    seed: int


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
    """Measure what adapters gain over the base at a site, with intervals, and recommend one or none.

    Args:
        data: The site's images. Only those that `label` chose need labels.
        domains: The adapters to compare with the base. The default is all of them.
        minimum: Floors for metrics, such as `{"accuracy": 0.9}`.
        max_class_loss: The most that any class may lose, as a share.
        group: A regular expression that finds a patient, video or camera in each image's name.
        random: Whether you vouch that the labelled images are a random sample of the site.
        report: An HTML file to write.

    Example:
        >>> acclimate.compare(model, acclimate.Data("photos/field", labels="labels.csv")).recommendation
    """
    runtime = Runtime.choose(device, precision)
    names = model.adapted(domains)
    if not names:
        raise InputError("There is nothing to compare the base with. Give an adapter.")
    floors.check_floors(model.task, minimum or {}, max_class_loss)
    model.check_base(names)
    if report is not None:
        check_writable(report)

    scored = _scored(model, names, data, Selection(random, group, seed), runtime)
    drawn_with = scored.sample.seed if scored.sample.kind == "disagreements" else order_seed(model, names, seed)
    # The best of several is recommended. So the chances that their intervals lie too high must add up to α at most.
    alpha = ALPHA * min(1, 1 / (LOW_ALPHA * len(names)))
    shown = confused_classes(model.task, list(scored.stats.values())) if scored.known.any() else []
    trials = {}
    adapters = []
    for name in names:
        trials[name], left_out, excluded = _trial(model, name, scored, Selection(random, group, drawn_with))
        gain = _gain(model, name, trials[name], alpha)
        found = _findings(model, scored.images, trials[name], shown, minimum or {}, max_class_loss)
        found |= {"left_out": left_out, "warnings": _warnings(model, name, scored, gain, excluded)}
        adapters.append(Compared(**asdict(gain), **found, domain=name, digest=model.digest(name)[:12]))

    result = _comparison(model, scored, trials, adapters, shown, random)
    if report is not None:
        _write_report(report, model, scored.images, result, trials, runtime, seed)
    return result


def _scored(model: Adaptable, names: Sequence[str], data: Any, selection: Selection, runtime: Runtime) -> Scored:
    """Run the base and the adapters, and refuse labels that cannot judge them."""
    random, group, seed = selection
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
        raise InputError(f"{images.name} has no labels. {model.task.gain_scale.remedy}")
    if known.all() or random:  # otherwise the labels may be of the base's mistakes only
        stop_if_mispaired(model, images, stats[SOURCE])
    predicted, confirmed = provenance(images)
    if known.any() and any(echoes(model.task, side) for side in stats.values()):
        predicted |= known & ~confirmed
    return Scored(images, sample, units, stats, bounds, answered, predicted)


def _trial(model: Adaptable, name: str, scored: Scored, selection: Selection) -> tuple[Trial, int, int]:
    """Return one adapter's trial, how many images its training rules out, and how many of those are labelled."""
    random, group, seed = selection
    known = scored.known
    learnt, reveals_others = recognise(memories_in(model.domain(name).training), scored.images)
    changes = scored.bounds[name].double().numpy()
    answered = scored.answered.get(name)
    judged = known if answered is None else np.isfinite(answered) & (changes > 0)
    left_out = np.isin(scored.units, scored.units[learnt])
    if (reveals_others & judged).any():
        left_out |= judged
    trusted = judged & ~scored.predicted & ~left_out
    needed = informative(model.task, changes) & ~left_out
    whole = group is not None and (random or (trusted & needed).sum() >= NEARLY_ALL * needed.sum())
    order = Order.of(scored.images.items, scored.units, ~left_out & (known | (not random)), seed, whole)
    trial = Trial(model.task, scored.stats[SOURCE], scored.stats[name], known, trusted, changes, order, answered)
    return trial, int(left_out.sum()), int((left_out & judged).sum())


def _gain(model: Adaptable, name: str, trial: Trial, alpha: float) -> Gain:
    gain = measure_gain(trial, alpha)
    if gain.verdict == "no-change" and formats.fingerprint(model.fold(name)) == formats.fingerprint(model.net):
        return replace(gain, interval=(0.0, 0.0))  # it is the base, on any image
    return gain


def _comparison(
    model: Adaptable,
    scored: Scored,
    trials: Mapping[str, Trial],
    adapters: list[Compared],
    shown: list[int],
    random: bool,
) -> Comparison:
    task = model.task
    truthful = scored.known & ~scored.predicted
    labelled = np.any([trial.trusted for trial in trials.values()], 0) if scored.answered else truthful
    base = select(scored.stats[SOURCE], torch.from_numpy(np.flatnonzero(truthful[scored.known])))
    chosen = scored.sample.kind == "random" and not random and any(adapter.stray for adapter in adapters)
    return Comparison(
        task=task.name,
        images=len(scored.images),
        units=int(scored.units.max()) + 1,
        labelled=int(labelled.sum()),
        sample="chosen" if chosen else scored.sample.kind,
        classes=[model.classes[position] for position in shown],
        base=Scores.of(task, base, shown) if truthful.any() else None,
        adapters=adapters,
        recommendation=words.recommend(adapters, task.gain_scale.unit, task.gain_scale.labels),
        identity=identity_of(model, scored.images),
        unit=task.gain_scale.unit,
        pooled=task.gain_scale.pooled,
    )


def _write_report(
    path: PathLike,
    model: Adaptable,
    images: Images,
    result: Comparison,
    trials: Mapping[str, Trial],
    runtime: Runtime,
    seed: int,
) -> None:
    from acclimate.reports.pages import write_comparison

    best = words.leading(result.adapters)
    trial = trials[best.domain]
    cases = {}
    if best.scores:
        positions = trial.order.images[trial.trusted[trial.order.images]]
        cases = informative_cases(model.task, *trial.stats(positions), torch.from_numpy(positions))
    write_comparison(path, result, galleries(model, best.domain, images, cases, runtime, seed))


def _sheet_of_answers(model: Adaptable, data: Any) -> Path | None:
    """For a task whose labels are never typed, a table can only hold answers to its questions."""
    labels = data.labels if isinstance(data, Data) and model.task.annotations.labelling else None
    return Path(labels) if labels and Path(labels).suffix.lower() in (".csv", ".tsv") else None


def _answered(
    model: Adaptable, names: Sequence[str], images: Images, sheet: Path, runtime: Runtime, seed: int
) -> tuple[dict[str, np.ndarray], dict[str, torch.Tensor]]:
    """For each domain, each image's gain and its bound."""
    answers = {row.item: row.label for row in read_answers(sheet, Spelling.yes_or_no()) if row.item}
    asked = disputes.questions_for(model, names, images, runtime, seed)
    gains = {name: disputes.answered_gains(asked[name], images.items, answers, str(sheet)) for name in names}
    return gains, {name: torch.from_numpy(disputes.counts_of(asked[name])) for name in names}


def _warnings(model: Adaptable, name: str, scored: Scored, gain: Gain, learnt: int) -> list[str]:
    kind = scored.sample.kind
    warnings = []
    if learnt:
        warnings.append(
            f"Left out {learnt:,} labelled images: the adapter was trained on these labels, or on images that cannot "
            "be told from them."
        )
    if predicted := int(scored.predicted.sum()):
        warnings.append(f"{predicted:,} labels are acclimate's own predictions, and do not count. {HOW_TO_CONFIRM}")
    if gain.stray + gain.skipped > max(2, gain.labelled / 4) and gain.stray + gain.labelled:
        cause = "Label from the top of the sheet, in its own order, and give `label` and `compare` the same --group."
        if kind == "random":
            cause = "If you drew these images at random yourself, say so with --random."
        elif kind == "varied":
            cause = "These were chosen to train on."
        elif draw_digest(model, name, scored.images.items) not in scored.sample.adapters:
            cause = "These were drawn for other adapters or images."
        count = gain.stray + gain.labelled
        warnings.append(
            f"The {count:,} labels leave gaps in the random order, and each gap counts against any claim. {cause}"
        )
    if warnings and gain.verdict == "unsure":
        warnings[-1] += f" {model.task.gain_scale.remedy}"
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
    trial = replace(trial, trusted=trial.trusted & images.known.numpy())  # answers about disputes give no metric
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
