"""One module that holds everything a run trains, and computes one step's losses."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from acclimate.data.images import Images
from acclimate.engine.average import Average
from acclimate.engine.branch import DomainBranch, Feed
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import BackboneMode, Settings
from acclimate.model import Adaptable
from acclimate.objectives import Objective
from acclimate.objectives.passes import Passes
from acclimate.support import SOURCE, parallel
from acclimate.support.errors import InputError, listing
from acclimate.support.seeds import seeded

JOINT_FACTOR_RATE = 3e-4


class Step(nn.Module):
    """Computes one step's losses. Its state dict is exactly what the run may change, and what a checkpoint holds."""

    def __init__(
        self,
        model: Adaptable,
        data: Mapping[str, Images | Feed],
        objectives: Sequence[Objective],
        backbone: BackboneMode,
        settings: Settings,
        runtime: Runtime,
    ) -> None:
        super().__init__()
        self._settings, self._device, self._detach_source = settings, runtime.device, backbone == "source"
        targets = [domain for domain in data if domain != SOURCE]
        self._roles = {domain: role for role, domain in enumerate([SOURCE, *targets])}
        self._shared = {} if backbone == "frozen" else _select(model.net, settings.layers)

        self._model, self._targets = model, targets
        self._factor_rate = settings.factor_rate or (JOINT_FACTOR_RATE if backbone == "joint" else None)
        for domain in targets if objectives and settings.steps else ():
            with seeded(runtime.device, "adapter", settings.seed, self._roles[domain]):
                model.adapter(domain).start(model.net, backbone == "joint")

        self.net = None if backbone == "frozen" else model.net
        self.adapters = nn.ModuleList(model.adapter(domain) for domain in targets)
        self.objectives = nn.ModuleList(objectives)
        self._objectives = list(objectives)
        for objective in objectives:
            with seeded(runtime.device, "build", *self._seed(objective)):
                objective.build(model.backbone.features, len(model.classes))
            objective.to(runtime.device)

        trained = [*self._shared.values(), *self.adapters.parameters()]
        self.average = Average(trained, settings.average, settings.teacher_every) if settings.average else None
        self._branches = {}
        for domain, images in data.items():
            shared = self._shared if domain == SOURCE or backbone == "joint" else ()
            role = self._roles[domain]
            self._branches[domain] = DomainBranch(model, domain, images, role, shared, self.average, settings, runtime)

    def forward(self, step: int) -> dict[str, Tensor]:
        """Every loss of the step, keyed "domain/name" by the last domain that its objective reads."""
        for branch in self._branches.values():
            branch.begin(step)
        with ExitStack() as stack:
            for adapter in map(self._model.adapter, self._targets):
                stack.enter_context(adapter.one_step())
            return self._losses(step)

    def _losses(self, step: int) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        model, steps = self._model, self._settings.steps
        for objective in self._objectives:
            branches = {domain: self._branches[domain] for domain in objective.domains}
            passes = Passes(branches, objective.labelled, self._detach_source, step, steps, model.task, model.inputs)
            with seeded(self._device, "objective", *self._seed(objective), step, own=True):
                for name, loss in objective(passes).items():
                    key = f"{objective.domains[-1]}/{name}"
                    losses[key] = losses[key] + loss if key in losses else loss
        for domain in self._targets:
            penalties = self._model.adapter(domain).penalties(self._model.net)
            losses |= {f"{domain}/{name}": loss for name, loss in penalties.items()}
        return losses

    def after_update(self, step: int) -> None:
        for adapter in map(self._model.adapter, self._targets):
            if adapter.after_step(self._model.net, step, self._settings.steps):
                parallel.follow_leader(adapter.tensors().values())
        if self.average is not None:
            self.average.update(step)

    def optimiser(self, fused: bool) -> torch.optim.Optimizer:
        """Return one AdamW for everything that trains. Adam updates each tensor alone, so domains stay independent."""
        settings, shared = self._settings, self._shared.values()
        groups = [
            ([p for p in shared if p.ndim > 1], settings.backbone_rate, settings.weight_decay),
            ([p for p in shared if p.ndim <= 1], settings.backbone_rate, 0.0),
            (list(self.objectives.parameters()), settings.objective_rate, 0.0),
        ]
        for adapter in map(self._model.adapter, self._targets):
            affine = adapter.scales_and_offsets()
            groups.append((affine, settings.adapter_rate_for(sum(p.numel() for p in affine)), 0.0))
            factors = [p for p in adapter.factors() if p.numel()]
            groups.append((factors, self._factor_rate or adapter.factor_rate, 0.0))
        if not any(parameters for parameters, _, _ in groups):
            raise InputError("There is nothing to train: the backbone is frozen and no adapter has parameters.")
        return torch.optim.AdamW(
            [{"params": p, "peak": rate, "weight_decay": decay} for p, rate, decay in groups if p],
            betas=settings.betas,
            amsgrad=settings.amsgrad,
            fused=fused,
        )

    def _seed(self, objective: Objective) -> tuple[object, ...]:
        kinds = [type(part).__name__ for part in objective.modules() if isinstance(part, Objective)]
        return self._settings.seed, *kinds, [self._roles[domain] for domain in objective.domains]


def _select(net: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Parameter]:
    free = {name: p for name, p in net.named_parameters() if p.requires_grad}
    chosen = {name: p for name, p in free.items() if any(fnmatchcase(name, pattern) for pattern in patterns)}
    if not chosen:
        raise InputError(f"layers={listing(patterns)} matches no trainable parameter. They are: {listing(free)}.")
    return chosen
