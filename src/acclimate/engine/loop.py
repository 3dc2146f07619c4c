"""`fit`: every method in the library trains through this function."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import torch
from torch import Tensor, nn

from acclimate.data.images import Images
from acclimate.engine.checkpoint import Checkpoint
from acclimate.engine.checks import check_adaptable, trained_layers, unreachable_layers
from acclimate.engine.inputs import load_inputs, memory_of, signature_of, stamp_of
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import LOG_EVERY, BackboneMode, Settings
from acclimate.engine.statistics import calibrate, pool
from acclimate.engine.step import Step
from acclimate.engine.trainer import Trainer
from acclimate.model import Adaptable, formats
from acclimate.objectives import Objective
from acclimate.summaries.memory import memories_in, remembering
from acclimate.support import SOURCE, parallel, progress
from acclimate.support.errors import InputError, TrainingError, listing
from acclimate.support.files import PathLike, discard

History = list[dict[str, float]]
Monitor = Callable[[int], Mapping[str, float]]


@torch.inference_mode(False)
def fit(
    model: Adaptable,
    data: Mapping[str, Any],
    objectives: Sequence[Objective],
    *,
    backbone: BackboneMode = "frozen",
    checkpoint: PathLike | None = None,
    monitor: Monitor | None = None,
    **settings: Any,
) -> History:
    """Minimise the sum of some objectives, and return the mean losses of every ten steps.

    A run that fails leaves the model as it was.

    Args:
        data: Images by domain. Each step draws a batch from every domain, and those domains' adapters train.
        objectives: The losses to add up.
        backbone: Whether the shared weights are "frozen", train on the "source" alone (Eq. 1 of Schneider et al. 2018),
            or train on every loss ("joint").
        checkpoint: A file to save to about twice a minute, and to continue from. It is removed at the end.
        monitor: A function of the step, whose numbers are returned with the losses.
        **settings: Training settings, such as `steps` and `seed`.

    Example:
        >>> acclimate.fit(model, {"field": images}, [acclimate.objectives.Entropy("field")], steps=100)
    """
    chosen = Settings.parse(settings, "Settings")
    runtime = Runtime.choose(chosen.device, chosen.precision)
    _check(model, data, objectives, backbone)
    if chosen.batch_size < 2 * parallel.size():
        raise InputError(f"{parallel.size()} processes share each batch, so it needs {2 * parallel.size()} images.")
    labelled = {domain for objective in objectives for domain in objective.labelled}
    images = {
        domain: load_inputs(model, source, labelled=domain in labelled, seed=chosen.seed)
        for domain, source in data.items()
    }

    history: History = []
    targets = [domain for domain in data if domain != SOURCE]
    trained = targets if backbone == "frozen" else list(data)
    optimises = bool(objectives and chosen.steps)
    changing: list[nn.Module] = [model.adapter(domain) for domain in targets]
    if backbone != "frozen":
        changing.append(model.net)
    with runtime.holding(model), rolled_back_on_failure(nn.ModuleList(changing)):
        if optimises and targets:
            _check_gradients(model, targets[0])
        # Before the step draws an adapter's random start, which differs between devices.
        starts = [formats.digest(model.domain(domain).tensors()) for domain in images] if checkpoint else []
        step = Step(model, images, objectives, backbone, chosen, runtime)
        if optimises:
            run = _identity(model, images, objectives, backbone) | {"starting adapters": starts} if checkpoint else {}
            history = _train(step, chosen, runtime, checkpoint, run, list(data), monitor)
            if chosen.statistics == "batch":
                pool(step)
        if chosen.statistics == "batch" and chosen.calibration:
            # Running averages lag behind the weights and include dropout's variance. The source goes
            # first, since targets may share some of its statistics.
            for domain in sorted(trained, key=lambda domain: domain != SOURCE):
                sample = images[domain].shuffled(chosen.seed).take_windows(chosen.calibration)
                calibrate(model, domain, sample, runtime, chosen.batch_size, prior=chosen.prior, frozen_too=False)
        parallel.follow_leader(step.state_dict().values())
        if not all(tensor.isfinite().all() for tensor in step.state_dict().values()):
            raise TrainingError("The run ended with non-finite weights and was undone. Lower the rates.")

    for domain in trained:
        used = chosen.model_dump(mode="json", exclude={"device"})
        training = {"backbone": backbone, "images": len(images[domain]), "settings": used}
        stamp = None
        if domain != SOURCE:
            stamp = stamp_of(model, images[domain])
            learnt = [memory_of(model, domain, images[name]) for name in _label_sources(domain, objectives, backbone)]
            training = remembering(training, [*memories_in(model.domain(domain).training), *learnt])
        signature = signature_of(model, images[domain])
        model.update(domain, training=training, stamp=stamp, signature=signature, appearance=None)
    if backbone != "frozen":
        model.update(SOURCE, profile=None)  # it was measured through other weights
    if checkpoint and parallel.rank() == 0:
        discard(checkpoint)
    return history


def _label_sources(domain: str, objectives: Sequence[Objective], backbone: str) -> list[str]:
    """Return the domains whose labels train this one, except the source, whose labels the base has learnt too."""
    reaching = [objective for objective in objectives if backbone == "joint" or domain in objective.domains]
    return sorted({name for objective in reaching for name in objective.labelled} - {SOURCE})


def _train(
    step: Step,
    settings: Settings,
    runtime: Runtime,
    path: PathLike | None,
    run: dict[str, Any],
    names: list[str],
    monitor: Monitor | None,
) -> History:
    trainer = Trainer(step, settings, runtime.shared(step))
    checkpoint = Checkpoint(path, settings, run, step, trainer.optimiser) if path else None
    done, history = checkpoint.resume() if checkpoint else (0, [])
    recent: dict[str, list[Tensor]] = defaultdict(list)

    with progress.bar(f"Training {listing(names, 3)}", settings.steps, done) as advance:
        for number in range(done, settings.steps):
            losses = trainer.update(number)
            if not any(loss.requires_grad for loss in losses.values()):
                raise InputError(f"At step {number}, the objectives depend on nothing that this run trains.")
            for name, loss in losses.items():
                recent[name].append(loss.detach())

            if (number + 1) % LOG_EVERY == 0 or number + 1 == settings.steps:
                joined = torch.stack([torch.stack(values).mean() for values in recent.values()])
                means = dict(zip(recent, parallel.mean(joined).tolist(), strict=True))  # one wait for all of them
                if bad := [name for name, value in means.items() if not math.isfinite(value)]:
                    raise TrainingError(
                        f"Training diverged: {listing(bad)} was not finite by step {number + 1}, and the run "
                        "was undone. Lower the rates, or use --precision fp32."
                    )
                history.append({"step": number + 1, **means, **(monitor(number + 1) if monitor else {})})
                recent.clear()
                advance(0, f"loss {sum(means.values()):.3f}")
            if checkpoint and parallel.rank() == 0:
                checkpoint.save_if_due(number + 1, history)
            advance()
    trainer.optimiser.zero_grad()
    if step.average is not None:
        step.average.adopt()
    return history


@contextmanager
def rolled_back_on_failure(module: nn.Module) -> Iterator[None]:
    before = {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}
    try:
        yield
    except BaseException:
        for name, tensor in module.state_dict().items():
            tensor.copy_(before[name])
        module.zero_grad()
        raise


def _check(model: Adaptable, data: Mapping[str, Any], objectives: Sequence[Objective], backbone: str) -> None:
    if backbone not in get_args(BackboneMode):
        raise InputError(f"Unknown backbone setting '{backbone}'. Use {listing(get_args(BackboneMode))}.")
    for domain in data:
        model.domain(domain)
    if missing := {domain for objective in objectives for domain in objective.domains} - set(data):
        raise InputError(f"An objective reads {listing(sorted(missing))}, for which there is no data.")
    if backbone == "source" and SOURCE not in data:
        raise InputError(f"backbone='source' trains the shared weights on '{SOURCE}' data, and there is none.")
    if backbone != "frozen" and (stale := set(model.domains) - {SOURCE, *data}):
        raise InputError(
            f"Training the shared weights would invalidate the adapters of {listing(sorted(stale))}. "
            "Give them data in this run, or remove them first."
        )


def _check_gradients(model: Adaptable, domain: str) -> None:
    check_adaptable(model)
    adapter = model.adapter(domain)
    if layers := unreachable_layers(model, adapter):
        cause = f"No gradient reaches {listing(layers, most=3)}: the network's forward uses no_grad or detach there."
        if set(layers) >= trained_layers(adapter):
            raise InputError(f"{cause} Remove that, or adapt without gradients: --method adabn, or auto.")
        progress.note(f"Note: {cause} Those layers get new statistics only.")


def _identity(
    model: Adaptable, images: Mapping[str, Images], objectives: Sequence[Objective], backbone: str
) -> dict[str, Any]:
    """What a checkpoint must share with this run, beside the settings. The data is sampled, as it may be huge."""

    def sample(data: Images) -> str:
        return f"{formats.digest({'pixels': data.sample(), 'labels': data.labels})} {data.noise}"

    def describe(objective: Objective) -> str:
        options = {k: v for k, v in vars(objective).items() if isinstance(v, int | float) and k != "training"}
        parts = "".join(describe(part) for part in objective.children() if isinstance(part, Objective))
        return f"{type(objective).__name__}{sorted(options.items())}{parts}"

    return {
        "backbone": backbone,
        "model": formats.fingerprint(model.net),
        "adapter options": json.loads(json.dumps([model.adapter(d).options() for d in images if d != SOURCE])),
        "task": [model.task.name, model.inputs.kind, model.backbone.feature_layer],
        "data": [sample(data) for data in images.values()],
        "objectives": [describe(objective) for objective in objectives],
    }
