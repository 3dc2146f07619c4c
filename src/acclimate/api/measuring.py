"""The labels that `adapt` keeps out of training, and the comparison on them that ends its run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from acclimate.api.comparing import judge, write_report
from acclimate.data.images import Images
from acclimate.data.loading import Data
from acclimate.engine.inference import measure
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.adaptation import Adaptation
from acclimate.evaluation.baseline import Against, Baseline
from acclimate.evaluation.comparison import Gate
from acclimate.evaluation.floors import check_metric_names
from acclimate.evaluation.measurements import Measurements, Selection
from acclimate.evaluation.sampling import RESERVED, with_measuring_part
from acclimate.evaluation.units import units_of
from acclimate.methods import method_named
from acclimate.model import Adaptable, Domain
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike
from acclimate.tasks import scores

CHECKED = 16  # labelled images, on which a task of the user's own is tried before training


@dataclass(frozen=True)
class Measuring:
    images: Images  # the whole site
    kept: torch.Tensor  # which of them have a label that is for measuring
    baseline: Baseline
    gate: Gate
    selection: Selection

    def check(self, model: Adaptable, runtime: Runtime) -> None:
        """Check a custom task's errors and metric names now, so that the comparison cannot fail on them later."""
        if not model.task.units:  # the user's own task names its metrics only when it computes them
            stats = measure(model, SOURCE, self.images[self.kept][:CHECKED], runtime, self.selection.seed)
            model.task.check_errors(stats)
            check_metric_names(self.gate.minimum, scores(model.task, stats))

    def finish(
        self, model: Adaptable, name: str, result: Adaptation, runtime: Runtime
    ) -> tuple[Domain, Adaptation, Callable[[PathLike], None]]:
        """Return the domain and the result with the measured verdict, and a function that writes the report."""
        drawn = self.images.drawn
        seed = self.selection.seed if drawn.kind == "random" else drawn.seed
        training = {**model.domain(name).training, RESERVED: seed}
        model.update(name, training=training)
        measured = Measurements(model, [name], self.baseline, self.images, None, self.selection, runtime)
        comparison = judge(measured, self.gate)
        best = comparison.best
        result = replace(
            result, comparison=comparison, met=comparison.met, verdict=best.verdict, expected_gain=best.interval
        )
        write = partial(write_report, measured=measured, result=comparison, made=result)
        return replace(model.domain(name), training=training | {"verdict": best.verdict}), result, write


def split_for_measuring(
    model: Adaptable,
    data: Any,
    method: str | None,
    unlabelled: bool,
    gate: Gate,
    against: Against,
    selection: Selection,
) -> tuple[Images, Measuring | None]:
    """Return the images to train on, and a `Measuring` if some labels are kept out of training to measure with."""
    labels = method_named(method or "auto").labels
    needed = gate.decides or against is not None
    if unlabelled and labels == "required":
        raise InputError(f"The method '{method}' needs labels, so it cannot run unlabelled.")
    if unlabelled and needed:
        raise InputError("--require, --min and --against need labels to measure with. Leave out --unlabelled.")
    gate.check(model)
    random, group, seed = selection
    load = partial(load_inputs, model, data, seed=seed)
    has_list = isinstance(data, Data) and data.labels is not None
    if unlabelled or (labels == "never" and not needed and not has_list):
        return load(labelled=False), None
    if labels == "required" and not needed and not (images := load(labelled=True)).measuring:
        return images, None

    images = with_measuring_part(load(labelled=None), seed, group, needed, random)
    kept = images.among(images.measuring) & images.known
    measuring = None
    if kept.any():
        measuring = Measuring(images, kept, Baseline.of(model, against, data, seed, "train"), gate, selection)
    elif needed:
        raise InputError(
            f"None of the labels of {images.name} was drawn for measuring. Run `label` without an adapter, and "
            "label from the top. If you drew the labelled images at random yourself, say so with --random."
        )
    # The other images of a measuring image's group stay out too, since they could be memorised without labels.
    units = units_of(images, group)
    training = images[torch.from_numpy(~np.isin(units, units[kept.numpy()]))]
    return training.without_labels() if labels == "never" else training, measuring
