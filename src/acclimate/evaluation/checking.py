"""What `check` returns and shows."""

from dataclasses import dataclass

from acclimate.data.images import Images
from acclimate.engine.inference import BATCH_SIZE, predictor
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.details import Galleries
from acclimate.model import Adaptable
from acclimate.support import SOURCE
from acclimate.support.readings import Reading


@dataclass(frozen=True)
class Check:
    """`problems` and `untested` hold sentences. `metrics` are the model's on a sample of the `labelled` images."""

    readings: list[Reading]
    problems: list[str]
    untested: list[str]
    images: int
    labelled: int
    metrics: dict[str, float | None]


def drawn(model: Adaptable, images: Images | None, runtime: Runtime, seed: int) -> Galleries:
    """Draw a few random images, labelled ones first, each with the model's prediction."""
    task = model.task
    if images is None or model.preprocessing is None:
        return Galleries({})
    images = images.shuffled("check", seed)
    images = images[images.known.argsort(descending=True, stable=True)[: 2 * task.defaults.drawn]]
    predict = predictor(model, SOURCE, runtime)
    drawings = []
    for batch in images.full_images(BATCH_SIZE, seed=seed):
        for image, label, known, result in zip(*batch, predict(batch.images), strict=True):
            drawings.append(task.display.draw(image, {"Answer": result}, label if known else None, model.classes))
    return Galleries({"Some": list(zip(images.items, drawings, strict=True))})
