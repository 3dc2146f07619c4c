"""`adapt`: fit one new domain's adapter, and say what changed."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from acclimate.adapters import Adapter, Transfer, make_adapter
from acclimate.api.budget import hold_out, steps_for
from acclimate.api.methods import METHODS, Method, choose
from acclimate.core import SOURCE
from acclimate.data.images import Images
from acclimate.engine.inference import classify
from acclimate.engine.loop import History, Monitor, fit, load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Backbone, Settings
from acclimate.engine.statistics import owned_layers
from acclimate.errors import InputError, listing
from acclimate.files import PathLike
from acclimate.model import Adaptable
from acclimate.objectives import Objective, Supervised

MIN_UNLABELLED = 8
SAMPLE = 1000


@dataclass(frozen=True)
class Snapshot:
    """How a domain classifies the checked images. All values run from 0 to 1."""

    accuracy: float | None  # None without labels
    confidence: float
    commonest: float  # the share of the most predicted class


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` did. `before` and `after` describe `checked` images, unseen in training if `held_out`."""

    domain: str
    method: str
    parameters: int  # every number that the adapter stores, statistics included
    ranks: dict[str, list[int]] | None  # of a transfer adapter
    images: int
    seconds: float
    checked: int
    held_out: bool
    before: Snapshot
    after: Snapshot
    warnings: list[str]
    history: History


def adapt(
    model: Adaptable,
    data: Any,
    name: str = "target",
    *,
    method: str | None = None,
    unlabelled: bool = False,
    kind: str | Adapter = "norm",
    source: Any = None,
    backbone: Backbone = "frozen",
    checkpoint: PathLike | None = None,
    monitor: Monitor | None = None,
    **settings: Any,
) -> Adaptation:
    """Add the domain `name` to `model` and fit its adapter to `data`. A failed run adds nothing.

    The default method is "supervised", or "infomax" if `unlabelled`. Methods that need no labels never read
    them. `source` is labelled data of the model's own domain. Unless `backbone` is "frozen", the shared weights
    train too, in place: see `fit`.
    """
    start = time.perf_counter()
    method, recipe = choose(method, unlabelled)
    given = Settings.parse(settings, "Settings")
    runtime = Runtime.choose(given.device, given.precision)
    objectives = _objectives(method, recipe, name, source is not None, backbone)
    model.add(name, adapter_for(kind, {}, method, backbone) if isinstance(kind, str) else kind)
    try:
        if not objectives and not owned_layers(model, name):
            raise InputError(f"{method} needs batch norm statistics, and this network has none. Use infomax.")
        images = load_inputs(model, data, labelled=recipe.labelled, seed=given.seed)
        if not recipe.labelled and len(images) < MIN_UNLABELLED:
            raise InputError(f"{images.name} has {len(images)} images; {method} needs at least {MIN_UNLABELLED}.")
        images, held_out = hold_out(images, given.seed) if recipe.labelled else (images, None)
        checked = images.shuffled(given.seed)[:SAMPLE] if held_out is None else held_out

        before = _snapshot(model, SOURCE, checked, runtime, given.seed)
        # A backbone that trains on the source alone must not learn even the size of the target.
        steps = recipe.steps if backbone == "source" else steps_for(images, recipe.steps)
        settings = {**recipe.settings, "steps": steps, **settings}
        everything = {name: images}
        if any(SOURCE in objective.domains for objective in objectives):
            everything[SOURCE] = source
        history = fit(
            model, everything, objectives, backbone=backbone, checkpoint=checkpoint, monitor=monitor, **settings
        )
        after = _snapshot(model, name, checked, runtime, given.seed)
    except BaseException:
        model.remove(name)
        raise

    model._training[name]["method"] = method
    adapter = model._adapter(name)
    return Adaptation(
        domain=name,
        method=method,
        parameters=sum(tensor.numel() for tensor in adapter.saved().values()),
        ranks=adapter.ranks if isinstance(adapter, Transfer) else None,
        images=len(images),
        seconds=time.perf_counter() - start,
        checked=len(checked),
        held_out=held_out is not None,
        before=before,
        after=after,
        warnings=_warnings(before, after, recipe.caution),
        history=history,
    )


def adapter_for(kind: str, options: Mapping[str, Any], method: str | None, backbone: str) -> Adapter:
    # As published, a solver's two domains share their scales and offsets.
    published = backbone == "joint" and method in METHODS and METHODS[method].needs_source
    return make_adapter(kind, {"affine": not published, **options})


def _objectives(method: str, recipe: Method, name: str, has_source: bool, backbone: Backbone) -> list[Objective]:
    if recipe.needs_source and not has_source:
        raise InputError(f"{method} needs labelled images of the model's own domain: give --source DATA.")
    objectives = recipe.objectives(name)
    if backbone == "frozen":
        if has_source and not recipe.needs_source:
            solvers = listing(key for key, other in METHODS.items() if other.needs_source)
            raise InputError(f"{method} on a frozen backbone has no use for a source. These methods do: {solvers}.")
        # A loss on the source alone could train nothing.
        return [objective for objective in objectives if name in objective.domains]
    if not objectives:
        raise InputError(f"{method} has no loss, so it cannot train the backbone.")
    return [Supervised(SOURCE), *objectives] if has_source and not recipe.needs_source else objectives


def _snapshot(model: Adaptable, domain: str, images: Images, runtime: Runtime, seed: int) -> Snapshot:
    confidences, predicted = classify(model, domain, images, runtime, seed=seed)
    labelled = bool((images.labels >= 0).all())
    return Snapshot(
        accuracy=(predicted == images.labels).double().mean().item() if labelled else None,
        confidence=confidences.mean().item(),
        commonest=predicted.bincount().max().item() / len(predicted),
    )


def _warnings(before: Snapshot, after: Snapshot, caution: str) -> list[str]:
    if before.accuracy is not None and after.accuracy is not None:
        worse = after.accuracy < before.accuracy
        return ["The adapter scores below the base on the checked images."] if worse else []
    notes = [f"Without labels, the method's effect on accuracy is unknown. {caution}"]
    # One class has taken over half of the images that were not in the commonest class before.
    if after.commonest > (1 + before.commonest) / 2:
        shares = f"{after.commonest:.0%} of the images, up from {before.commonest:.0%}"
        notes.insert(0, f"The run collapsed: one class now takes {shares}. Do not deploy this adapter.")
    return notes
