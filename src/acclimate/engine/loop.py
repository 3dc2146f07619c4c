"""`fit`: every method in the library trains through this function."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import torch
from torch import Tensor, nn

from acclimate import formats, parallel, progress
from acclimate.core import SOURCE
from acclimate.data import signature
from acclimate.data.images import Images
from acclimate.data.loading import load_images
from acclimate.engine.checkpoint import Checkpoint
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import LOG_EVERY, Backbone, Settings
from acclimate.engine.statistics import calibrate, pool
from acclimate.engine.step import Step
from acclimate.errors import InputError, TrainingError, listing
from acclimate.files import PathLike, discard
from acclimate.model import Adaptable
from acclimate.objectives import Objective

History = list[dict[str, float]]
Monitor = Callable[[int], Mapping[str, float]]


def fit(
    model: Adaptable,
    data: Mapping[str, Any],
    objectives: Sequence[Objective],
    *,
    backbone: Backbone = "frozen",
    checkpoint: PathLike | None = None,
    monitor: Monitor | None = None,
    **settings: Any,
) -> History:
    """Minimise the sum of `objectives`, drawing one batch a step from each domain in `data`.

    The adapters of those domains always train. The shared weights stay as they are (`backbone="frozen"`),
    train on source data alone ("source": Eq. 1 of Schneider et al. 2018, where nothing about the targets can
    affect them), or train on every loss ("joint"). A run that fails leaves the model as it was.

    With `checkpoint`, the run is saved there about twice a minute, continues from that file if it exists, and
    removes it at the end. Returns the mean losses of every ten steps, each with its "step" and with whatever
    `monitor` returns for that step.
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
    changing = [model._adapter(domain) for domain in data if domain != SOURCE] + [model.net] * (backbone != "frozen")
    with runtime.holding(model), _rolled_back_on_failure(nn.ModuleList(changing)):
        step = Step(model, images, objectives, backbone, chosen, runtime)
        if objectives and chosen.steps:
            run = _identity(model, images, objectives, backbone) if checkpoint else {}
            history = _train(step, chosen, runtime, checkpoint, run, list(data), monitor)
            if chosen.statistics == "batch":
                pool(step)
        if chosen.statistics == "batch" and chosen.calibration:
            # Running averages lag behind the weights and include dropout's variance. The source goes
            # first, since targets may share some of its statistics.
            for domain in sorted(data, key=lambda domain: domain != SOURCE):
                if domain != SOURCE or backbone != "frozen":
                    sample = images[domain].shuffled(chosen.seed)[: chosen.calibration]
                    calibrate(
                        model, domain, sample, runtime, chosen.batch_size, prior=chosen.prior, frozen_too=not objectives
                    )
        parallel.follow_leader(step.state_dict().values())
        if not all(tensor.isfinite().all() for tensor in step.state_dict().values()):
            raise TrainingError("The run ended with non-finite weights and was undone. Lower the rates.")

    model._mixes.clear()
    for domain in data:
        if domain != SOURCE or backbone != "frozen":
            sign(model, domain, images[domain])
            model._training[domain] = {
                "backbone": backbone,
                "images": len(images[domain]),
                "settings": chosen.model_dump(mode="json", exclude={"device"}),
            }
    if checkpoint and parallel.rank() == 0:
        discard(checkpoint)
    return history


def sign(model: Adaptable, domain: str, images: Images) -> None:
    """Remember what the domain's images look like, for routing."""
    if model.preprocessing and min(model.preprocessing.size) >= signature.MIN_SIDE and len(images) > 1:
        batches = images.shuffled("signature")[: signature.SAMPLE].batches(32)
        model._signatures[domain] = signature.Signature.of(torch.cat([signature.traits(batch) for batch in batches]))


def load_inputs(model: Adaptable, data: Any, *, labelled: bool | None, seed: int, split: str = "train") -> Images:
    images = load_images(data, model.preprocessing, model.classes, labelled=labelled, seed=seed, usual_split=split)
    if model.preprocessing is None and images.pixels.ndim - 1 != len(model._input_shape):
        shape = tuple(images.pixels.shape[1:])
        raise InputError(f"The model takes inputs of shape {model._input_shape}, but the data has {shape}.")
    return images


def _train(
    step: Step,
    settings: Settings,
    runtime: Runtime,
    path: PathLike | None,
    run: dict[str, Any],
    names: list[str],
    monitor: Monitor | None,
) -> History:
    optimiser = step.optimiser()
    checkpoint = Checkpoint(path, settings, run, step, optimiser) if path else None
    done, history = checkpoint.resume() if checkpoint else (0, [])
    fabric = runtime.fabric()
    forward, optimiser = fabric.setup(runtime.shared(step), optimiser)
    recent: dict[str, list[Tensor]] = defaultdict(list)

    with torch.enable_grad(), progress.bar(f"Training {listing(names, 3)}", settings.steps, done) as advance:
        for number in range(done, settings.steps):
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * settings.rate_factor(number)
            optimiser.zero_grad()
            losses = forward(number)
            if not any(loss.requires_grad for loss in losses.values()):
                raise InputError(f"At step {number}, the objectives depend on nothing that this run trains.")
            fabric.backward(torch.stack(list(losses.values())).sum())
            optimiser.step()
            step.after_update(number)
            for name, loss in losses.items():
                recent[name].append(loss.detach())

            if (number + 1) % LOG_EVERY == 0 or number + 1 == settings.steps:
                means = {name: parallel.mean(torch.stack(values).mean()).item() for name, values in recent.items()}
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
    optimiser.zero_grad()
    if step.average is not None:
        step.average.adopt()
    return history


@contextmanager
def _rolled_back_on_failure(module: nn.Module) -> Iterator[None]:
    before = {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}
    try:
        yield
    except BaseException:
        for name, tensor in module.state_dict().items():
            tensor.copy_(before[name])
        module.zero_grad()
        raise


def _check(model: Adaptable, data: Mapping[str, Any], objectives: Sequence[Objective], backbone: str) -> None:
    if backbone not in get_args(Backbone):
        raise InputError(f"Unknown backbone setting '{backbone}'. Use {listing(get_args(Backbone))}.")
    for domain in data:
        model._own(domain)
    if missing := {domain for objective in objectives for domain in objective.domains} - set(data):
        raise InputError(f"An objective reads {listing(sorted(missing))}, for which there is no data.")
    if backbone == "source" and SOURCE not in data:
        raise InputError(f"backbone='source' trains the shared weights on '{SOURCE}' data, and there is none.")
    if backbone != "frozen" and (stale := set(model.domains) - {SOURCE, *data}):
        raise InputError(
            f"Training the shared weights would invalidate the adapters of {listing(sorted(stale))}. "
            "Give them data in this run, or remove them first."
        )


def _identity(
    model: Adaptable, images: Mapping[str, Images], objectives: Sequence[Objective], backbone: str
) -> dict[str, Any]:
    """What a checkpoint must share with this run, beside the settings. The data is sampled, as it may be huge."""

    def sample(data: Images) -> str:
        pixels = data.pixels[data.rows[:: 1 + len(data) // 64]]
        return f"{formats.digest({'pixels': pixels, 'labels': data.labels})} {data.noise}"

    def describe(objective: Objective) -> str:
        options = {k: v for k, v in vars(objective).items() if isinstance(v, int | float) and k != "training"}
        parts = "".join(describe(part) for part in objective.children() if isinstance(part, Objective))
        return f"{type(objective).__name__}{sorted(options.items())}{parts}"

    return {
        "backbone": backbone,
        "model": formats.fingerprint(model.net),
        "adapters": [formats.digest(model._own(domain)) for domain in images],
        "data": [sample(data) for data in images.values()],
        "objectives": [describe(objective) for objective in objectives],
    }
