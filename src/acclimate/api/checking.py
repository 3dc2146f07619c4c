"""`check`: how acclimate reads a network and its data, and whether the two fit."""

from typing import Any

from acclimate.data.images import Images
from acclimate.data.labels import UnknownClassError
from acclimate.engine.inference import BATCH_SIZE, measure, predictor
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.evaluation.checking import Check
from acclimate.evaluation.details import Galleries, identity_of
from acclimate.evaluation.misreadings import better_by_labels, can_show_misreading, misread_inputs, untested
from acclimate.evaluation.pairing import mispairing
from acclimate.model import Adaptable
from acclimate.model.preparing import CONFLICT, conflict_in_words
from acclimate.support import SOURCE
from acclimate.support.files import PathLike
from acclimate.support.outputs import PAGE
from acclimate.support.readings import AmbiguityError
from acclimate.tasks import scores

SCORED = 1000, 256  # labelled images, for a cheap and for a costly network


def check(
    model: Adaptable,
    data: Any,
    *,
    report: PathLike | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> Check:
    """List how the model and the data are read, and test the whole chain for misreadings.

    Args:
        data: Some images, with or without labels.
        report: An HTML file to write, which shows images as the network sees them, with their labels.

    Example:
        >>> acclimate.check(model, "photos/lab").problems
    """
    runtime = Runtime.choose(device, precision)
    if report is not None:
        PAGE.check(report)
    images, problems = _loaded(model, data, seed)
    readings = dict(model.readings)
    if CONFLICT in readings and not model.domain(SOURCE).training:  # training has settled it
        problems.append(conflict_in_words(readings[CONFLICT].value, readings[CONFLICT].basis))
    metrics = {}
    if images is not None:
        readings |= images.readings
        problems += images.problems
        labelled = images.labelled().shuffled("check", seed)[: model.budget.images(*SCORED)]
        found = [misread_inputs(model, images, runtime)]
        if len(labelled):
            stats = measure(model, SOURCE, labelled, runtime, seed)
            metrics = scores(model.task, stats)
            if can_show_misreading(labelled):
                found.append(mispairing(model.task.scoring.confusion(stats), model.classes))
                found.append(None if any(found) else better_by_labels(model, labelled, runtime))
        problems += filter(None, found)
    result = Check(
        readings=list(readings.values()),
        problems=problems,
        untested=[] if images is None else untested(model, images),
        images=0 if images is None else len(images),
        labelled=0 if images is None else int(images.known.sum()),
        metrics=metrics,
    )
    if report is not None:
        from acclimate.reports.pages import write_page

        identity = {} if images is None else identity_of(model, images)
        write_page(report, "check.html", r=result, identity=identity, galleries=_gallery(model, images, runtime, seed))
    return result


def _loaded(model: Adaptable, data: Any, seed: int) -> tuple[Images | None, list[str]]:
    """Return the images or None, and the ambiguities found. If only the labels are ambiguous, load without them."""
    problems: list[str] = []
    for labelled in (None, False):
        try:
            return load_inputs(model, data, labelled=labelled, seed=seed, split="test"), problems
        except (AmbiguityError, UnknownClassError) as error:
            if str(error) not in problems:
                problems.append(str(error))
    return None, problems


def _gallery(model: Adaptable, images: Images | None, runtime: Runtime, seed: int) -> Galleries:
    """Draw a few random images, labelled ones first, each with the model's prediction."""
    task = model.task
    if images is None or model.preprocessing is None:
        return {}
    images = images.shuffled("check", seed)
    images = images[images.known.argsort(descending=True, stable=True)[: 2 * task.defaults.drawn]]
    predict = predictor(model, SOURCE, runtime)
    drawings = []
    for batch in images.full_images(BATCH_SIZE, seed=seed):
        for image, label, known, result in zip(*batch, predict(batch.images), strict=True):
            drawings.append(task.display.draw(image, {"Answer": result}, label if known else None, model.classes))
    return {"Some": list(zip(images.items, drawings, strict=True))}
