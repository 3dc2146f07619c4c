"""Where the adapter may not own the head, the last normalisation layers learn the same answers, on kept activations."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from acclimate.adapters import Norm
from acclimate.backbones.tail import Tail, tail_of
from acclimate.data.images import Images
from acclimate.data.preprocessing import normalise
from acclimate.data.store import spool
from acclimate.engine.loop import fit
from acclimate.engine.runtime import Network
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.search import Search
from acclimate.methods.site import Fitted
from acclimate.model import Adaptable, Domain
from acclimate.objectives import Supervised

SHARE = 6  # one layer in so many is late
EPOCHS, LEAST_STEPS, BATCH, RATE = 8, 60, 32, 0.1
IN_MEMORY = 2**28  # bytes of activations; more go to a temporary file


def taught(search: Search, start: Candidate, probe: Candidate, images: Images) -> Iterator[Candidate]:
    """`images` are labelled with the answers of `probe`."""
    site = search.site
    assert start.adapter is not None
    adapter = search.model.built(start.adapter)
    own = adapter.tensors()
    paths = [path for path in start.moments if f"{path}.weight" in own]
    if not paths:
        return
    late = paths[-math.ceil(len(paths) / SHARE) :]
    view = Domain(adapter).view(search.model.net)
    example = normalise(next(images.batches(2, site.runtime.device)), search.model.preprocessing)
    if (tail := tail_of(view, search.model.backbone, late[0], example)) is None:
        return

    activations = _kept(search, tail, Domain(adapter), images)
    alone = Adaptable(tail, example=activations[:2].to(site.runtime.device), task=search.model.task)
    names = [f"net.{path}" for path in late]
    alone.add(site.name, Norm(statistics=False, include=names))
    steps = max(LEAST_STEPS, EPOCHS * len(images) // BATCH)
    usual: dict[str, Any] = {"steps": steps, "batch_size": BATCH, "adapter_rate": RATE, "statistics": "stored"}
    data = {site.name: images.with_pixels(activations)}
    history = fit(alone, data, [Supervised(site.name)], **usual | dict(site.settings))
    for name, tensor in alone.adapter(site.name).tensors().items():
        own[name.removeprefix("net.")].detach().copy_(tensor)
    training = {name: alone.domain(site.name).training[name] for name in ("backbone", "settings")}
    found = search.look(f"{probe.name} in the late layers", adapter, probe.kinds)
    yield replace(found, trained=Fitted(Domain(adapter, training), history))


@torch.no_grad()
def _kept(search: Search, tail: Tail, domain: Domain, images: Images) -> Tensor:
    runtime = search.site.runtime
    view = domain.view(search.model.net)
    latest: list[Tensor] = []
    view.get_submodule(tail.cut).register_forward_hook(lambda *call: latest.append(call[-1].float().cpu().clone()))
    network = Network(view, search.model, runtime)

    def activations(batch: Tensor) -> Tensor:
        network.outputs(batch)
        return latest.pop().contiguous()

    size = activations(next(images.batches(2, runtime.device)))[0].nbytes * len(images)
    batches = map(activations, images.batches(BATCH, runtime.device, search.site.given.seed))
    return torch.cat([*batches]) if size <= IN_MEMORY else spool(batches)
