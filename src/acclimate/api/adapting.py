"""`adapt`: fit one new domain's adapter, and say what changed."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from acclimate import parallel
from acclimate.adapters import Adapter, Norm, Transfer, make_adapter
from acclimate.api import auto
from acclimate.api.adaptation import Adaptation, Snapshot
from acclimate.api.budget import GENTLE_RATE, hold_out, is_delicate, length_for, rate_for
from acclimate.api.evidence import COPIES, MIN_IMAGES, collapsed, observe, weigh
from acclimate.api.infer import blend
from acclimate.api.methods import METHODS, Method, method_named
from acclimate.core import SOURCE
from acclimate.data.images import Images
from acclimate.engine.loop import Monitor, fit, load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Backbone, Settings
from acclimate.engine.statistics import owned_layers
from acclimate.errors import InputError, listing
from acclimate.files import PathLike, check_writable
from acclimate.model import Adaptable
from acclimate.objectives import Objective, Supervised
from acclimate.objectives.augment import is_photo

MIN_UNLABELLED = 8
PLENTY = 30  # labels a class
CHECKED, CHECKED_PHOTOS = 1000, 200
LIMITS = "Without labels, the verdict rests on how steady the predictions are, and a steady one can still be wrong."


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
    bank: Sequence[str] | None = None,
    report: PathLike | None = None,
    checkpoint: PathLike | None = None,
    monitor: Monitor | None = None,
    **settings: Any,
) -> Adaptation:
    """Add the domain `name` to `model` and fit its adapter to `data`. A failed run adds nothing.

    The default method is "supervised" if many images have labels, else "auto". `source` is labelled data of the
    model's own domain. Unless `backbone` is "frozen", the shared weights train too, in place: see `fit`. `bank`
    names the domains that "infer" mixes, by default all. `report` is an HTML file to write.
    """
    start = time.perf_counter()
    given = Settings.parse(settings, "Settings")
    runtime = Runtime.choose(given.device, given.precision)
    if report is not None:
        check_writable(report)
    method, images = _method_and_images(model, data, method or ("infer" if bank else None), unlabelled, given.seed)
    recipe = METHODS[method]
    objectives = _objectives(method, recipe, name, source is not None, backbone)
    if bank and method != "infer":
        raise InputError(f"Only infer starts from other adapters; {method} does not.")
    bank = model.domains[1:] if bank is None else bank

    model.add(name, adapter_for(kind, {}, method, backbone) if isinstance(kind, str) else kind)
    try:
        if method == "adabn" and not owned_layers(model, name):
            raise InputError("adabn needs batch norm statistics, and this network has none. Use auto.")
        if method in ("adabn", "infer") and not isinstance(model._adapter(name), Norm):
            raise InputError(f"{method} trains nothing, so it gives a norm adapter only.")
        most = CHECKED_PHOTOS if is_photo(images.pixels) else CHECKED
        held_out: Images | None = None
        if method == "auto":
            images, held_out = auto.split(images, most, given.seed)
        elif recipe.labelled:
            images, held_out = hold_out(images, given.seed)
        checked = images.shuffled(given.seed)[:most] if held_out is None else held_out
        copies = 0 if recipe.labelled else COPIES
        before = observe(model, SOURCE, checked, runtime, given.seed, copies)
        search = auto.Search(model, name, images, checked, before, settings, checkpoint)
        chosen, weights, warnings = None, {}, []

        if method == "auto":
            best = search.run()
            chosen, history, after = best.name, best.history, best.seen
            warnings += _nothing_helped(checked, len(search.tried)) if chosen == auto.UNCHANGED else []
        else:
            weights = blend(model, name, images, bank) if method == "infer" else {}
            everything = {name: images}
            if any(SOURCE in objective.domains for objective in objectives):
                everything[SOURCE] = load_inputs(model, source, labelled=True, seed=given.seed)
            # A backbone that trains on the source alone must not learn even the size of the target.
            length = length_for(everything.get(SOURCE, images) if backbone == "source" else images, recipe.steps)
            usual = {"adapter_rate": rate_for(model._adapter(name), recipe.rate), **recipe.settings, **length}
            if backbone != "frozen" and is_delicate(model, images):
                usual["backbone_rate"] = GENTLE_RATE
            settings = usual | settings
            history = fit(
                model, everything, objectives, backbone=backbone, checkpoint=checkpoint, monitor=monitor, **settings
            )
            after = observe(model, name, checked, runtime, given.seed, copies)
            if not recipe.labelled and collapsed(before, after):
                warnings.append(
                    f"The run collapsed: one class grew from {before.mix.max():.0%} to {after.mix.max():.0%}."
                )
                if backbone == "frozen":
                    model._put(name, Norm(), model._training[name])
                    warnings[-1] += " It was undone, so this adapter changes nothing."
                    after = before

        snapshots = Snapshot.of(before, checked.labels), Snapshot.of(after, checked.labels)
        verdict, evidence = (None, None) if recipe.labelled else weigh(before, after, checked.labels)
        if recipe.labelled and (snapshots[1].accuracy or 0) < (snapshots[0].accuracy or 0):
            warnings.append("The adapter scores below the base on the checked images.")
        elif not recipe.labelled and after is not before:
            warnings.append(f"{LIMITS} {recipe.caution}".strip())
        model._training[name] = model._training[name] | {"method": method, "verdict": verdict}
        adapter = model._adapter(name)
        result = Adaptation(
            domain=name,
            method=method,
            parameters=sum(tensor.numel() for tensor in adapter.saved().values()),
            ranks=adapter.ranks if isinstance(adapter, Transfer) else None,
            images=len(images),
            seconds=time.perf_counter() - start,
            checked=len(checked),
            held_out=held_out is not None,
            before=snapshots[0],
            after=snapshots[1],
            verdict=verdict,
            evidence=evidence,
            chosen=chosen,
            candidates={candidate.name: candidate.verdict for candidate in search.tried},
            weights=weights,
            warnings=warnings,
            history=history,
        )
        if report is not None and parallel.rank() == 0:
            from acclimate.api.page import write_page

            write_page(report, model, result, checked, before, after, given.seed)
    except BaseException:
        model.remove(name)
        raise
    return result


def adapter_for(kind: str, options: Mapping[str, Any], method: str | None, backbone: str) -> Adapter:
    # As published, a solver's two domains share their scales and offsets.
    published = backbone == "joint" and method in METHODS and METHODS[method].needs_source
    return make_adapter(kind, {"affine": not published, **options})


def _method_and_images(
    model: Adaptable, data: Any, method: str | None, unlabelled: bool, seed: int
) -> tuple[str, Images]:
    """Labels are read by supervised, and by auto where only some images have one."""
    needs_labels = method is not None and method_named(method).labelled
    if unlabelled and needs_labels:
        raise InputError(f"The method '{method}' needs labels, so it cannot run unlabelled.")
    may_read = not unlabelled and method in (None, "auto")
    images = load_inputs(model, data, labelled=None if may_read else needs_labels, seed=seed)
    known = images.labelled()
    if needs_labels or (method is None and len(known) >= min(len(images) / 2, PLENTY * len(model.classes))):
        return method or "supervised", known
    if len(images) < MIN_UNLABELLED:
        raise InputError(f"{images.name} has {len(images)} images; {method or 'auto'} needs at least {MIN_UNLABELLED}.")
    return method or "auto", images.without_labels() if len(known) == len(images) else images


def _objectives(method: str, recipe: Method, name: str, has_source: bool, backbone: Backbone) -> list[Objective]:
    if recipe.needs_source and not has_source:
        raise InputError(f"{method} needs labelled images of the model's own domain: give --source DATA.")
    objectives = ((backbone != "joint" and recipe.adapter_only) or recipe.objectives)(name)
    if backbone == "frozen":
        if has_source and not recipe.needs_source:
            solvers = listing(key for key, other in METHODS.items() if other.needs_source)
            raise InputError(f"{method} on a frozen backbone has no use for a source. These methods do: {solvers}.")
        # A loss on the source alone could train nothing.
        return [objective for objective in objectives if name in objective.domains]
    if not objectives:
        raise InputError(f"{method} cannot train the backbone. Name another --method.")
    return [Supervised(SOURCE), *objectives] if has_source and not recipe.needs_source else objectives


def _nothing_helped(checked: Images, tried: int) -> list[str]:
    few = f" There are too few images to tell: auto needs {2 * MIN_IMAGES}." * (len(checked) < MIN_IMAGES)
    empty = " The network has no normalisation layers: try --kind transfer." * (tried == 1 and not few)
    return [f"Nothing was shown to help, so this adapter changes nothing.{few}{empty}"]
