"""Before a run: can an adapter act on this network, and learn?"""

from dataclasses import replace

import torch

from acclimate.adapters import Adapter
from acclimate.backbones.faults import fault_of, trial_inputs, without_gradients
from acclimate.model import Adaptable, Domain
from acclimate.support.errors import InputError


def check_adaptable(model: Adaptable) -> None:
    """Raise if no adapter can act on the network. Wrapping skips this, so that such a saved model still predicts."""
    if fault := fault_of(model.net, model.backbone, model.inputs.shape, model.device):
        raise InputError(fault)


def trained_layers(adapter: Adapter) -> set[str]:
    return {name.rpartition(".")[0] for name, tensor in adapter.tensors().items() if tensor.requires_grad}


def unreachable_layers(model: Adaptable, adapter: Adapter) -> list[str]:
    """The layers that shape the outputs, but whose scales and offsets no gradient reaches.

    If gradients arrive only when the input requires one, this sets the backbone's `gradient_through_input`.
    """
    trial = model.built(adapter)
    scales = set(trial.scales_and_offsets())
    parameters = {name: t for name, t in trial.tensors().items() if t.requires_grad and t in scales}
    if not parameters or not model.backbone.differentiable:
        return []
    view, inputs = Domain(trial).view(model.net), trial_inputs(model.inputs.shape, model.device, 2)
    missed, through_input = without_gradients(lambda batch: model.backbone.answer(view(batch)), parameters, inputs)
    if through_input:
        model.backbone = replace(model.backbone, gradient_through_input=True)
    if not missed:
        return []
    with torch.no_grad():
        before = model.backbone.answer(view(inputs.clone()))
        for name in missed:
            parameters[name].add_(1)
        # An auxiliary head gets no gradient either, and needs none.
        matters = not torch.equal(before, model.backbone.answer(view(inputs)))
    return list(dict.fromkeys(name.rpartition(".")[0] for name in missed)) if matters else []
