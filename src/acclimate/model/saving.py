"""A model and its domains, to and from their files."""

import torch

from acclimate.adapters import Adapter, make_adapter
from acclimate.backbones.views import copied
from acclimate.model import formats
from acclimate.model.base import Base
from acclimate.model.domain import Domain
from acclimate.model.stamp import REMEDY, Stamp
from acclimate.summaries.memory import memories_in, remembering
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike
from acclimate.tasks import name_of


def save_model(model: Base, source: Domain, path: PathLike) -> None:
    header = formats.ModelHeader(
        net=model.origin.net,
        config=model.origin.config,
        factory=model.origin.factory,
        classes=model.classes,
        input_shape=model.inputs.shape,
        preprocessing=model.preprocessing,
        training=dict(source.training),
        signature=source.signature,
        task=name_of(model.task),
        inputs=model.inputs.kind,
        features=model.backbone.feature_layer,
        profile=source.profile,
        appearance=source.appearance,
        readings=tuple(model.readings.values()),
        headless=model.origin.headless,
    )
    formats.write(path, header, model.net.state_dict())


def save_adapter(model: Base, domain: Domain, adapter: Adapter, path: PathLike) -> None:
    header = formats.AdapterHeader(
        kind=adapter.kind,
        options=adapter.options(),
        base=formats.fingerprint(model.net),
        net=model.origin.net,
        training=remembering(domain.training, memories_in(domain.training)),  # drops the sketches of format 3
        signature=domain.signature,
        meaning=domain.stamp.meaning if domain.stamp else model.meaning,
        appearance=domain.appearance,
    )
    formats.write(path, header, adapter.saved())


@torch.inference_mode(False)
def read_adapter(model: Base, path: PathLike, any_base: bool = False) -> Domain:
    """Load an adapter file as a `Domain`. With `any_base`, the network need only have the same layers."""
    header, tensors = formats.read(path, formats.AdapterHeader)
    mine = formats.fingerprint(model.net)
    if header.base != mine and model.dtypes:  # older files fingerprint a half-precision network in its own dtype
        mine = formats.fingerprint(model.as_given(copied(model.net)))
    if header.base != mine and not any_base:
        raise InputError(
            f"{path} is an adapter for another base model ({header.net or 'custom'} {header.base[:12]}), not "
            f"for this one ({model.origin.net or 'custom'} {mine[:12]}). {REMEDY}"
        )
    if not any_base and (mismatch := header.meaning.mismatch(model.meaning)):
        raise InputError(f"{path} is an adapter for a model with these weights, but with {mismatch}. {REMEDY}")
    try:
        adapter = model.built(make_adapter(header.kind, header.options))
        adapter.restore(tensors)
    except (InputError, TypeError) as error:
        raise InputError(f"Cannot load {path}: {error}") from error
    return Domain(
        adapter, header.training, header.signature, None, header.appearance, Stamp.of(model.net, header.meaning)
    )
