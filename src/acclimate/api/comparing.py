"""`compare`: the base and its adapters side by side, on labels."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from acclimate.core import SOURCE
from acclimate.engine.inference import all_outputs
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.evidence.comparison import Compared, Comparison, Scores, confused_classes, measure_gain, per_class
from acclimate.evidence.sampling import adapter_mark, image_marks, sample_of
from acclimate.model import Adaptable, formats
from acclimate.reports.identity import identity_of
from acclimate.reports.words import recommend
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike, check_writable

NOT_RANDOM = {
    "varied": "These labels are not one random sample, so they cannot speak for the other images.",
    "disagreements": "These labels were drawn for other adapters or images, so they cannot speak for the rest.",
}
TRAINED_ON = "The adapter was trained on these labels, so they would flatter it and are not used."
REMEDY = "Draw new ones with `label` and this adapter."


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
    runtime, names, task = Runtime.choose(device, precision), model.adapted(domains), model.task
    if not names:
        raise InputError("There is nothing to compare the base with. Give an adapter.")
    if report is not None:
        check_writable(report)
    images = load_inputs(model, data, labelled=None, seed=seed, split="test")
    sample, known = sample_of(images), images.known
    outputs = {name: all_outputs(model, name, images, runtime, seed).logits for name in (SOURCE, *names)}
    labels, seen = images.labels[known], {name: side[known] for name, side in outputs.items()}
    shown = confused_classes(task, labels, list(seen.values())) if len(labels) else []
    marks = set(image_marks(images.labelled()))

    adapters = []
    for name in names:
        drawn_for_it = sample.kind == "random" or adapter_mark(model, name, images.items) in sample.adapters
        trained_on = bool(marks.intersection(model.domain(name).training.get("labelled", "").split()))
        usable = images.without_labels() if trained_on else images
        gain = measure_gain(task, outputs[SOURCE], outputs[name], usable, sample, drawn_for_it)
        if gain.disagreements and not len(labels):
            raise InputError(f"{images.name} has no labels. Run `label` to choose images, and give --labels FILE.")
        doubts = [TRAINED_ON] if trained_on else [] if drawn_for_it else [NOT_RANDOM[sample.kind]]
        scored = len(labels) and not trained_on
        classes = per_class(task, seen[SOURCE], seen[name], labels) if scored else {}
        adapters.append(
            Compared(
                **asdict(gain),
                domain=name,
                digest=formats.digest(model.adapter(name).saved())[:12],
                scores=Scores.of(task, seen[name], labels, shown) if scored else None,
                per_class={model.classes[position]: row for position, row in classes.items()},
                warnings=[f"{doubt} {REMEDY}" for doubt in doubts],
            )
        )
    result = Comparison(
        task=task.name,
        images=len(images),
        labelled=len(labels),
        sample=sample.kind,
        classes=[model.classes[position] for position in shown],
        base=Scores.of(task, seen[SOURCE], labels, shown) if len(labels) else None,
        adapters=adapters,
        recommendation=recommend(adapters, task.in_points),
        identity=identity_of(model, images),
    )
    if report is not None:
        from acclimate.reports.comparison import write_comparison

        write_comparison(report, model, result, images, outputs, seed)
    return result
