"""A gain from a person's answers about what two domains dispute, where whole labels would take too long."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from acclimate.data.images import Images
from acclimate.engine.inference import BATCH_SIZE, full_images, predictor
from acclimate.engine.runtime import Runtime
from acclimate.model import Adaptable
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.tasks.questions import Question

ANSWERS = ("yes", "no")
ROW = re.compile(r"(.*?) @ (-?\d.*)", re.DOTALL)

Asked = list[list[Question]]  # for each image


def row_name(item: str, question: Question) -> str:
    return f"{item} @ {question.name}"


def questions_for(
    model: Adaptable, names: Sequence[str], images: Images, runtime: Runtime, seed: int
) -> dict[str, Asked]:
    """About each domain against the source."""
    labelling = model.task.annotations.labelling
    assert labelling is not None
    model = model.on(runtime.device)
    predictors = {name: predictor(model, name, runtime) for name in (SOURCE, *names)}
    asked: dict[str, Asked] = {name: [] for name in names}
    with full_images("Comparing", images, BATCH_SIZE, runtime.device, seed) as batches:
        for batch in batches:
            before = predictors[SOURCE](batch.images)
            for name in names:
                pairs = zip(before, predictors[name](batch.images), strict=True)
                asked[name] += [labelling.questions(old, new, model.classes) for old, new in pairs]
    return asked


def counts_of(asked: Asked) -> np.ndarray:
    """The most that each image's errors can differ by."""
    return np.array([len(questions) for questions in asked], float)


def answered_gains(asked: Asked, items: Sequence[str], answers: Mapping[str, str], where: str) -> np.ndarray:
    """The fall in each image's errors, or NaN unless all of its questions have an answer under their `row_name`.

    An answer is matched by what it is about. So it serves any adapter that raises the same question, and no other.
    """
    given: dict[str, dict[str, bool]] = defaultdict(dict)
    for name, answer in answers.items():
        if (parts := ROW.fullmatch(name)) is None:
            raise InputError(f"{where}: '{name}' is no question from the page of `label`.")
        given[parts[1]][parts[2]] = answer == ANSWERS[0]
    gains = np.zeros(len(items))
    for position, (item, questions) in enumerate(zip(items, asked, strict=True)):
        for question in questions:
            own = given.get(item, {})
            asked_as = question.name if question.name in own else next(filter(question.is_named, own), None)
            gains[position] += np.nan if asked_as is None else question.side * (1 if own[asked_as] else -1)
    if answers and not (np.isfinite(gains) & (counts_of(asked) > 0)).any() and not given.keys() & set(items):
        raise InputError(f"None of the answers in {where} is for one of these images. Is it of another site?")
    return gains
