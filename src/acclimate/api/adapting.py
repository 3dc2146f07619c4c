"""`adapt`: fit one new domain's adapter, and say what changed."""

import contextlib
import copy
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, get_args

import torch

from acclimate.adapters import Adapter, make_adapter
from acclimate.api.measuring import split_for_measuring
from acclimate.data.images import Images
from acclimate.engine.checks import check_adaptable
from acclimate.engine.inputs import load_inputs
from acclimate.engine.loop import Monitor, rolled_back_on_failure
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import BackboneMode, Settings
from acclimate.evaluation.adaptation import Adaptation
from acclimate.evaluation.baseline import Against
from acclimate.evaluation.comparison import Gate, Requirement
from acclimate.evaluation.details import details_of
from acclimate.evaluation.measurements import Selection
from acclimate.evaluation.misreadings import stop_if_misread, try_labels
from acclimate.methods import METHODS, method_named
from acclimate.methods.folds import MIN_FOR_FOLDS
from acclimate.methods.site import Effort, Mix, Site
from acclimate.methods.summary import Conclusion, conclude
from acclimate.methods.teacher.opening import open_teacher, teacher_for
from acclimate.methods.warm_start import PASSED_OVER, warm_started
from acclimate.model import Adaptable, Domain
from acclimate.model.saving import read_adapter
from acclimate.reports.advice import advise
from acclimate.support import SOURCE, parallel
from acclimate.support.errors import InputError, listing
from acclimate.support.files import PathLike
from acclimate.support.outputs import PAGE
from acclimate.tasks.records import NEEDS

MIN_UNLABELLED = 8
CHECKED = 1000, 200  # the most images that a summary looks at, for a cheap and for a costly network


@torch.inference_mode(False)
def adapt(
    model: Adaptable,
    data: Any,
    name: str = "target",
    *,
    method: str | None = None,
    unlabelled: bool = False,
    kind: str | Adapter | None = None,
    source: Any = None,
    backbone: BackboneMode = "frozen",
    bank: Sequence[str] | None = None,
    report: PathLike | None = None,
    checkpoint: PathLike | None = None,
    monitor: Monitor | None = None,
    effort: Effort = "full",
    mix: Mix = "unknown",
    teacher: PathLike | Adaptable | None = None,
    prompt: str | None = None,
    start: PathLike | None = None,
    replace: bool = False,
    require: Requirement | None = None,
    margin: float = 0.0,
    minimum: Mapping[str, float] | None = None,
    max_class_loss: float | None = None,
    accept_loss: Sequence[str] = (),
    against: Against = None,
    group: str | None = None,
    random: bool = False,
    **settings: Any,
) -> Adaptation:
    """Add a domain to the model, and fit its adapter to a site's images. A failed run changes nothing.

    Labels that `label` drew for measuring never reach the adapter. The run ends with `compare` on them, for which
    `require`, `margin`, `minimum`, `max_class_loss`, `accept_loss`, `against`, `group` and `random` are.

    Args:
        data: The site's images, with any number of labels.
        name: The new domain's name.
        method: The default, "auto", makes a few candidates and chooses among them.
        unlabelled: Whether to ignore the labels that `data` has.
        kind: A kind's name, or an adapter with its options. The default is "norm", or "filter" for grainy images.
        source: Images of the model's own domain.
        backbone: Unless it is "frozen", the shared weights train too, in place. See `fit`.
        bank: The domains that the method "infer" mixes. The default is all of them.
        report: An HTML file to write.
        checkpoint: A file from which an interrupted run continues.
        monitor: A function of the step, whose numbers join the history.
        effort: With "quick", auto takes no gradient steps.
        mix: "source" says that the site has all of the source's classes, in roughly similar shares.
        teacher: A stronger network that labels the images for auto.
        prompt: The teacher's text, if it is a CLIP or SigLIP.
        start: An earlier adapter's file or domain, from which the run continues if that adapter is ahead.
        replace: Whether a successful run replaces a domain of the same name.
        **settings: Training settings, such as `steps` and `seed`.

    Example:
        >>> acclimate.adapt(model, "photos/field", "field", mix="source")
    """
    began = time.perf_counter()
    given = Settings.parse(settings, "Settings")
    runtime = Runtime.choose(given.device, given.precision)
    model.check_free(name, replace)
    if bank and name in bank:
        raise InputError(f"'{name}' is being fitted, so it cannot be in the bank.")
    for option, value, choices in (("effort", effort, get_args(Effort)), ("mix", mix, get_args(Mix))):
        if value not in choices:
            raise InputError(f"Unknown {option} '{value}'. Use {listing(choices)}.")
    check_adaptable(model)
    if report is not None:
        PAGE.check(report)
    if method is None and bank:
        method = "infer"
    elif method is None and (effort == "quick" or teacher is not None):
        method = "auto"
    gate = Gate(require, margin, minimum or {}, max_class_loss, accept_loss)
    selection = Selection(random, group, given.seed)
    images, measuring = split_for_measuring(model, data, method, unlabelled, gate, against, selection)
    if measuring and backbone != "frozen":
        raise InputError("A run that trains the backbone cannot measure its gain. Run `compare --against` later.")
    method, images = _method_for(images, method, backbone)
    _check_method(model, method, source is not None, backbone, bool(bank))
    if effort == "quick" and method not in ("auto", "adabn", "infer"):
        raise InputError(f"{method} takes gradient steps, which --effort quick rules out. Use auto.")
    if teacher is not None and method != "auto":
        raise InputError(f"Only auto learns from a teacher; {method} does not.")
    if teacher is None and prompt is not None:
        raise InputError("A prompt needs a CLIP or SigLIP as the teacher.")
    stop_if_misread(model, images, runtime)
    try_labels(model, images, runtime, given.seed)
    if measuring:
        measuring.check(model, runtime)
    chosen = METHODS[method]
    taught_by = None
    if teacher is not None:
        taught_by = teacher_for(model, open_teacher(teacher, model, prompt), data, source, runtime, given.seed)

    snapshot = model.on(runtime.device) if backbone == "frozen" else copy.copy(model)
    old = None if start is None else _starting_domain(snapshot, start, method)
    if old is not None and old.adapter is not None:
        kind = make_adapter(old.adapter.kind, old.adapter.options())
    adapter = snapshot.built(kind if isinstance(kind, Adapter) else adapter_for(kind, {}, method, backbone))
    snapshot.put(name, Domain(adapter))
    images, held_out = chosen.split(model, images, given.seed)
    source_labels = None if chosen.source == "optional" else True
    site = Site(
        model=snapshot,
        name=name,
        adapter=adapter,
        images=images,
        checked=_training_sample(model, images, given.seed) if held_out is None else held_out,
        settings=settings,
        source=None if source is None else load_inputs(model, source, labelled=source_labels, seed=given.seed),
        backbone=backbone,
        bank=[other for other in model.domains[1:] if other != name] if bank is None else bank,
        checkpoint=checkpoint,
        monitor=monitor and _exposing_domain(monitor, model, snapshot, name),
        held_out=held_out is not None,
        effort=effort,
        mix=mix,
        warp=chosen.labels != "required",
        teacher=taught_by,
        free_kind=kind is None,
    )
    with contextlib.nullcontext() if backbone == "frozen" else rolled_back_on_failure(model.net):
        if backbone != "frozen":
            site.before  # noqa: B018  # cache it now, as the backbone is about to train
        site = site if old is None else warm_started(site, old)
        conclusion = conclude(site, method, chosen, chosen.run(site), began)
        domain, result = conclusion.domain, conclusion.result
        if method == "auto" and site.monitor:  # the chosen candidate may have taken no step, or not the last ones
            snapshot.put(name, domain)
            result.history.append({"step": domain.training["settings"]["steps"], **site.monitor(1)})
        if old is not None and site.start is None:
            result.warnings.append(PASSED_OVER)
        write: Callable[[PathLike], None] = partial(_write_report, site, conclusion)
        if measuring:
            domain, result, write = measuring.finish(snapshot, name, result, runtime)
        if report is not None and parallel.rank() == 0:
            try:
                write(report)
            except Exception as error:  # a failed report must not lose the adapter, which took far longer to make
                result.warnings.append(f"The report was not written, but the adapter is kept. {error}")
        assert domain.adapter is not None
        domain.adapter.to(model.device)
        model.put(name, domain, new=not replace)
    if backbone != "frozen":
        model.put(SOURCE, snapshot.domain(SOURCE))
    return result


def adapter_for(kind: str | None, options: Mapping[str, Any], method: str | None, backbone: str) -> Adapter:
    # As published, methods that train jointly on source and target share the norm layers' scales and offsets.
    published = backbone == "joint" and method in METHODS and METHODS[method].source == "required"
    return make_adapter("norm" if kind is None else kind, {"affine": not published, **options})


def _method_for(images: Images, method: str | None, backbone: str) -> tuple[str, Images]:
    """Return the method and its images. The default is auto.

    With labels, it is supervised if the backbone trains or there are too few images to choose among candidates.
    """
    labels = method_named(method or "auto").labels
    if labels == "required" and not images.known.any():
        raise InputError(f"The method '{method}' needs labels, and {images.name} has none to train on.")
    known = images.labelled()
    too_few = len(known) < MIN_FOR_FOLDS and len(images) - len(known) < MIN_UNLABELLED
    if labels == "required" or (method is None and len(known) and (too_few or backbone != "frozen")):
        return method or "supervised", known
    if len(known) < MIN_FOR_FOLDS and len(images.take_windows(MIN_UNLABELLED)) < MIN_UNLABELLED:
        raise InputError(f"{images.name} has {len(images)} images; {method or 'auto'} needs at least {MIN_UNLABELLED}.")
    return method or "auto", images if len(known) else images.without_labels()


def _starting_domain(model: Adaptable, start: PathLike, method: str) -> Domain:
    if method in ("adabn", "infer"):
        raise InputError(f"{method} trains nothing, so it has no use for --start.")
    if isinstance(start, str) and start in model:
        return Domain(model.built(model.adapter(start)), model.domain(start).training)
    return read_adapter(model, start, any_base=True)


def _training_sample(model: Adaptable, images: Images, seed: int) -> Images:
    """Return the images to check when none are held out: the labelled ones, or else a random sample."""
    if images.known.any():
        return images.labelled().shuffled(seed)
    return images.shuffled(seed)[: model.budget.images(*CHECKED)]


def _check_method(model: Adaptable, name: str, has_source: bool, backbone: str, has_bank: bool) -> None:
    method = METHODS[name]
    if not method.suits(model.task):
        lacks = NEEDS[method.needs or ""]
        others = listing(other for other in METHODS if METHODS[other].suits(model.task))
        raise InputError(f"{name} needs {lacks}, so it makes no sense for the task '{model.task.name}'. Use {others}.")
    if method.source == "required" and not has_source:
        raise InputError(f"{name} needs labelled images of the model's own domain: give --source DATA.")
    if has_source and method.source == "backbone" and backbone == "frozen":
        users = listing(other for other in METHODS if METHODS[other].source != "backbone")
        raise InputError(f"{name} on a frozen backbone has no use for a source. These methods do: {users}.")
    if backbone != "frozen" and not method.trains_backbone:
        raise InputError(f"{name} cannot train the backbone. Name another --method.")
    if has_bank and name != "infer":
        raise InputError(f"Only infer starts from other adapters; {name} does not.")


def _exposing_domain(monitor: Monitor, model: Adaptable, snapshot: Adaptable, name: str) -> Monitor:
    """Wrap `monitor` so that the user's model holds the unfinished domain during each call, and can score it.

    Each of `auto`'s runs counts its steps from zero. The monitor gets their total, as trackers need a rising step.
    """
    earlier_runs = latest = 0

    def watch(step: int) -> Mapping[str, float]:
        nonlocal earlier_runs, latest
        earlier_runs += latest if step <= latest else 0
        latest = step
        old = model.domain(name) if name in model else None
        model.put(name, Domain(model.built(snapshot.adapter(name)).to(model.device)))
        try:
            return monitor(earlier_runs + step)
        finally:
            if old is None:
                model.remove(name)
            else:
                model.put(name, old)

    return watch


def _write_report(site: Site, conclusion: Conclusion, path: PathLike) -> None:
    from acclimate.reports.pages import write_page

    _, result, checked, before, after = conclusion
    details = details_of(site.model, site.name, checked, before, after, site.runtime, site.given.seed)
    write_page(path, "adaptation.html", r=result, recommendation=advise(result), **details)
