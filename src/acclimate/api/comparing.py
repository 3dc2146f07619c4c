"""`compare`: the base and its adapters side by side, on labels."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from acclimate.data.images import Images
from acclimate.engine.inference import all_outputs
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.segmenting import tally
from acclimate.engine.settings import Precision
from acclimate.evaluation.comparison import (
    MAX_CONFUSED,
    Compared,
    Comparison,
    Gain,
    Scores,
    confused_classes,
    measure_gain,
    per_class,
)
from acclimate.evaluation.overlap import iou_gain
from acclimate.evaluation.sampling import adapter_mark, image_marks, sample_of
from acclimate.model import Adaptable, formats
from acclimate.reports.identity import identity_of
from acclimate.reports.words import leading, recommend
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike, check_writable
from acclimate.tasks.segmentation import ious_of, metrics_of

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
    model.check_base(names)
    if report is not None:
        check_writable(report)
    images = load_inputs(model, data, labelled=None, seed=seed, split="test")
    if task.spatial:
        return _compare_masks(model, images, names, report, runtime, seed)
    sample, known = sample_of(images), images.known
    outputs = {name: all_outputs(model, name, images, runtime, seed).logits for name in (SOURCE, *names)}
    labels, seen = images.labels[known], {name: side[known] for name, side in outputs.items()}
    shown = confused_classes(task, labels, list(seen.values())) if len(labels) else []
    marks = set(image_marks(images.labelled()))

    adapters = []
    for name in names:
        drawn_for_it = sample.kind == "random" or adapter_mark(model, name, images.items) in sample.adapters
        trained_on = _trained_on(model, name, marks)
        usable = images.without_labels() if trained_on else images
        gain = measure_gain(task, outputs[SOURCE], outputs[name], usable, sample, drawn_for_it)
        if gain.disagreements and not len(labels):
            remedy = (
                "Draw a few masks" if model.task.spatial else "Run `label` to choose images, and give --labels FILE"
            )
            raise InputError(f"{images.name} has no labels. {remedy}.")
        doubts = [TRAINED_ON] if trained_on else [] if drawn_for_it else [NOT_RANDOM[sample.kind]]
        scored = len(labels) and not trained_on
        classes = per_class(task, seen[SOURCE], seen[name], labels) if scored else {}
        adapters.append(
            Compared(
                **asdict(gain),
                **_facts(model, name),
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
        from acclimate.reports.pages import galleries

        best = leading(adapters)
        pictures = galleries(model, images, outputs[SOURCE], outputs[best.domain], seed) if best.scores else {}
        write_comparison(report, model, result, pictures)
    return result


def _compare_masks(
    model: Adaptable, images: Images, names: list[str], report: PathLike | None, runtime: Runtime, seed: int
) -> Comparison:
    """The images that have masks are taken for a random sample of the site."""
    if not len(masked := images.labelled()):
        raise InputError(f"{images.name} has no masks. Draw them for a random few images, and give --masks DIR.")
    tallies = {name: tally(model, name, masked, runtime, seed) for name in (SOURCE, *names)}
    marks, base = set(image_marks(masked)), tallies[SOURCE].overlaps
    shown = len(model.classes) <= MAX_CONFUSED

    def scored(name: str) -> Scores:
        counts, confusion = tallies[name]
        return Scores({**metrics_of(counts.sum(0))}, confusion.tolist() if shown else None, None, [])

    adapters = []
    for name in names:
        gain, facts = iou_gain(base, tallies[name].overlaps), _facts(model, name)
        old, new = ious_of(base.sum(0)), ious_of(tallies[name].overlaps.sum(0))
        classes = {model.classes[k]: {"before": old.get(k, 0.0), "after": new.get(k, 0.0)} for k in sorted(old | new)}
        if _trained_on(model, name, marks):
            gain, warning = (
                Gain(0.0, (-1.0, 1.0), "unsure", gain.disagreements, 0, 0, 0, None),
                f"{TRAINED_ON} Draw others.",
            )
            adapters.append(Compared(**asdict(gain), **facts, scores=None, per_class={}, warnings=[warning]))
        else:
            adapters.append(Compared(**asdict(gain), **facts, scores=scored(name), per_class=classes, warnings=[]))
    result = Comparison(
        task=model.task.name,
        images=len(images),
        labelled=len(masked),
        sample="random",
        classes=list(model.classes) if shown else [],
        base=scored(SOURCE),
        adapters=adapters,
        recommendation=recommend(adapters, True, "masks"),
        identity=identity_of(model, images),
    )
    if report is not None:
        from acclimate.reports.comparison import write_comparison
        from acclimate.reports.overlays import overlays

        best = leading(adapters)
        gains = (tallies[best.domain].overlaps - base)[:, 0].sum(1) / base[:, 1].sum(1).clamp(min=1)
        orders = {"Fixed": gains, "Broken": -gains} if best.scores else {}
        write_comparison(report, model, result, overlays(model, best.domain, masked, orders, runtime, seed))
    return result


def _facts(model: Adaptable, name: str) -> dict[str, Any]:
    return {"domain": name, "digest": formats.digest(model.adapter(name).saved())[:12]}


def _trained_on(model: Adaptable, name: str, marks: set[str]) -> bool:
    return bool(marks.intersection(model.domain(name).training.get("labelled", "").split()))
