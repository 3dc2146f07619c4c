"""`compare`: the base and its adapters side by side, on labels."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from acclimate.engine.inference import side_by_side
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.evaluation.comparison import Compared, Comparison, image_gains, measure_gain
from acclimate.evaluation.details import galleries, identity_of
from acclimate.evaluation.misreadings import stop_if_misread
from acclimate.evaluation.sampling import draw_digest, image_digests, sample_of
from acclimate.evaluation.scores import Scores, confused_classes, per_class
from acclimate.model import Adaptable
from acclimate.reports.words import leading, recommend
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike, check_writable

NOT_RANDOM = {
    "varied": "These labels are not one random sample, so they cannot speak for the other images.",
    "disagreements": "These labels were drawn for other adapters or images, so they cannot speak for the rest.",
}
TRAINED_ON = "The adapter was trained on these labels, so they would flatter it and are not used."


def compare(
    model: Adaptable,
    data: Any,
    domains: Sequence[str] | str | None = None,
    *,
    report: PathLike | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> Comparison:
    """Measure what each of the `domains`, by default all added ones, gains over the source on all of `data`.

    Only some images need labels: those that `label` chose, or a random few. `report` is an HTML file to write.
    """
    runtime = Runtime.choose(device, precision)
    names = model.adapted(domains)
    task = model.task
    if not names:
        raise InputError("There is nothing to compare the base with. Give an adapter.")
    model.check_base(names)
    if report is not None:
        check_writable(report)
    everything = load_inputs(model, data, labelled=None, seed=seed, split="test")
    stop_if_misread(model, everything, runtime)
    labelled = everything.labelled()
    # A pooled gain cannot use where the two agree, so the images without a label have nothing to add.
    images = labelled if task.gain_scale.pooled else everything
    stats, bounds = side_by_side(model, names, images, runtime, seed)
    if not len(labelled) and (not len(images) or any(bound.any() for bound in bounds.values())):
        raise InputError(f"{images.name} has no labels. {task.gain_scale.remedy}")

    sample = sample_of(images)
    shown = confused_classes(task, list(stats.values())) if len(labelled) else []
    digests = set(image_digests(labelled))
    adapters = []
    for name in names:
        drawn_for_it = sample.kind == "random" or draw_digest(model, name, images.items) in sample.adapters
        trained_on = not digests.isdisjoint(model.domain(name).training.get("labelled", "").split())
        usable = images.without_labels() if trained_on else images
        scored = bool(usable.known.any())
        gain = measure_gain(task, stats[SOURCE], stats[name], bounds[name], usable, sample, drawn_for_it)
        doubts = [] if drawn_for_it else [NOT_RANDOM[sample.kind]]
        if trained_on:
            doubts = [TRAINED_ON]
        adapters.append(
            Compared(
                **asdict(gain),
                domain=name,
                digest=model.digest(name)[:12],
                scores=Scores.of(task, stats[name], shown) if scored else None,
                per_class=per_class(task, stats[SOURCE], stats[name], labelled) if scored else {},
                warnings=[f"{doubt} {task.gain_scale.remedy}" for doubt in doubts],
            )
        )
    result = Comparison(
        task=task.name,
        images=len(everything),
        labelled=len(labelled),
        sample=sample.kind,
        classes=[model.classes[position] for position in shown],
        base=Scores.of(task, stats[SOURCE], shown) if len(labelled) else None,
        adapters=adapters,
        recommendation=recommend(adapters, task.gain_scale.unit, task.gain_scale.labels),
        identity=identity_of(model, everything),
        unit=task.gain_scale.unit,
        pooled=task.gain_scale.pooled,
    )
    if report is not None:
        from acclimate.reports.pages import write_comparison

        best = leading(adapters)
        gains = image_gains(task, stats[SOURCE], stats[best.domain], images)
        orders = {"Fixed": gains, "Broken": -gains} if best.scores else {}
        write_comparison(report, result, galleries(model, best.domain, images, orders, runtime, seed))
    return result
