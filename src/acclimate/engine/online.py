"""Adapting while predicting: TENT (Wang et al. 2021), EATA (Niu et al. 2022) and SAR (Niu et al. 2023)."""

import copy
import math
from typing import Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.core import SOURCE
from acclimate.core.sites import has_statistics
from acclimate.core.views import with_scratch_buffers
from acclimate.engine.runtime import Network, Runtime
from acclimate.engine.settings import Precision
from acclimate.errors import InputError, listing
from acclimate.model import Adaptable
from acclimate.objectives.entropy import entropy

Method = Literal["tent", "eata", "sar"]

BLOCK = 64
RADIUS = 0.05  # of SAR's ascent
STREAM = "stream"


class Online:
    """Call it with each batch of a stream, from one thread. It adapts a private copy of the domain.

    Images are predicted with running statistics, and each 64 then give one update, so the size of the batches changes
    nothing. A block with few classes gives no update, as its statistics are not the domain's. `resets` counts the
    times that predictions collapsed and the copy went back to its start.
    """

    _fisher: list[Tensor] | None
    _recent: Tensor | None

    def __init__(
        self,
        model: Adaptable,
        domain: str = SOURCE,
        *,
        method: Method = "tent",
        rate: float = 5e-3,
        device: str = "auto",
        precision: Precision = "auto",
    ) -> None:
        if method not in get_args(Method):
            raise InputError(f"Unknown online method '{method}'. Use {listing(get_args(Method))}.")
        runtime = Runtime.choose(device, precision)
        self._model = mine = copy.deepcopy(model).to(runtime.device)
        mine._adapters = {} if domain == SOURCE else {STREAM: mine._adapter(domain)}
        if domain == SOURCE:
            mine.add(STREAM)
        own, factors = mine._own(STREAM), set(mine._adapter(STREAM).factors())
        self._parameters = [p for p in mine._adapter(STREAM).parameters() if p not in factors]
        if not self._parameters:
            raise InputError("Adapting online needs normalisation layers with scales and offsets of the domain's own.")
        self._live = with_scratch_buffers(mine.net, own) | own
        self._start = {name: tensor.detach().clone() for name, tensor in self._live.items()}
        self._origin = [parameter.detach().clone() for parameter in self._parameters]

        def network(tensors: dict[str, Tensor], learning: bool) -> Network:
            view = mine._view(STREAM, tensors)
            for layer in filter(has_statistics, view.modules()):
                layer.train(learning)
            return Network(view, mine, runtime)

        self._predictor, self._learner = network(self._live, False), network(self._live, True)
        self._unadapted = network(self._start, False)
        self._method, self._rate, self._waiting = method, rate, list[tuple[Tensor, Tensor]]()
        self._reliable = 0.4 * math.log(len(model.classes))
        self._reset()
        self.resets = 0

    def __call__(self, images: Tensor | np.ndarray) -> Tensor:
        """Class probabilities N×K for uint8 or 0..1 images, from before they are learnt from."""
        rest, results = self._model._batch(images).to(self._model.device), []
        while len(rest):
            room = BLOCK - sum(len(part) for part, _ in self._waiting)
            part, rest = rest[:room], rest[room:]
            with torch.no_grad():
                results.append(self._predictor(part).logits.softmax(1))
            self._waiting.append((part, results[-1]))
            if len(part) == room:
                block, probabilities = map(torch.cat, zip(*self._waiting, strict=True))
                self._waiting.clear()
                self._learn(block, probabilities)
        return torch.cat(results) if results else rest.new_empty(0, len(self._model.classes))

    def _learn(self, images: Tensor, probabilities: Tensor) -> None:
        with torch.no_grad():
            before, now = variety(self._unadapted(images).logits), variety(probabilities)
        if now < before / 2 or not probabilities.isfinite().all():
            self.resets += 1
            self._reset()
        elif max(before, now) >= max(1.5, min(len(self._model.classes), BLOCK) / 2.5):
            self._optimiser.zero_grad()
            with torch.enable_grad():
                {"tent": self._tent, "eata": self._eata, "sar": self._sar}[self._method](images)
            self._optimiser.step()  # does nothing where no image gave a gradient

    def _tent(self, images: Tensor) -> None:
        entropy(self._learner(images).logits).mean().backward()

    def _eata(self, images: Tensor) -> None:
        """mean[sg(e^(E₀−H))·H] over reliable images unlike the recent ones, plus Σ F ⊙ (φ − φ₀)²."""
        logits = self._learner(images).logits
        if self._fisher is None:
            # From the first block: there is no source data here.
            own = F.cross_entropy(logits, logits.argmax(1))
            self._fisher = [
                g.square()
                for g in torch.autograd.grad(own, self._parameters, retain_graph=True, materialize_grads=True)
            ]
        h, p = entropy(logits), logits.detach().softmax(1)
        kept = h < self._reliable
        if self._recent is not None:
            # A one-hot p has cosine 1/√K with an even mix. This gives 0.4 for ten classes and 0.04 for a thousand.
            kept &= F.cosine_similarity(p, self._recent[None]) < 1.27 / math.sqrt(p.shape[1])
        if kept.any():
            mean = p[kept].mean(0)
            self._recent = mean if self._recent is None else self._recent.lerp(mean, 0.1)
            terms = zip(self._fisher, self._parameters, self._origin, strict=True)
            drift = sum((f * (now - then).square()).sum() for f, now, then in terms)
            (((self._reliable - h.detach()).exp() * h)[kept].mean() + drift).backward()

    def _sar(self, images: Tensor) -> None:
        """The gradient of the reliable images' entropy, taken a small step uphill."""
        h = entropy(self._learner(images).logits)
        if not (kept := h < self._reliable).any():
            return
        gradients = torch.autograd.grad(h[kept].mean(), self._parameters, materialize_grads=True)
        scale = RADIUS / (torch.cat([g.flatten() for g in gradients]).norm() + 1e-12)
        here = [parameter.detach().clone() for parameter in self._parameters]
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.detach().add_(scale * gradient)
        h = entropy(self._learner(images).logits)
        if (kept := kept & (h < self._reliable)).any():
            h[kept].mean().backward()
        for parameter, value in zip(self._parameters, here, strict=True):
            parameter.detach().copy_(value)

    def _reset(self) -> None:
        for name, tensor in self._live.items():
            tensor.detach().copy_(self._start[name])
        self._optimiser = torch.optim.Adam(self._parameters, self._rate)
        self._fisher = self._recent = None


def variety(scores: Tensor) -> float:
    """The effective number of classes among the predictions: e^H of their shares."""
    return math.exp(float(torch.special.entr(scores.argmax(1).bincount() / len(scores)).sum()))
