"""One network, many domains."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.adapters import Adapter, Norm, temperature
from acclimate.backbones.layers import all_tensors, digest
from acclimate.backbones.mixed import Mixed
from acclimate.backbones.outputs import Key, check_outputs
from acclimate.backbones.views import copied
from acclimate.data.batches import as_array
from acclimate.data.preprocessing import Preprocessing, normalise, to_unit
from acclimate.model import saving
from acclimate.model.base import Base
from acclimate.model.caches import Views
from acclimate.model.description import Description, Given
from acclimate.model.domain import Domain
from acclimate.summaries.signature import route
from acclimate.support import SOURCE
from acclimate.support.devices import sent
from acclimate.support.errors import InputError, listing
from acclimate.support.files import PathLike
from acclimate.tasks import Task

AUTO = "auto"
_changing = threading.RLock()  # held while a model's domains are changed; reads need no lock


class Adaptable(Base):
    """A network with named domains, each of which owns a small adapter over the shared weights.

    `net` is wrapped, not edited or copied. The domain "source" is `net` itself. Give `preprocessing`, or an
    `example` batch such as `net` takes, in which case inputs are resized to it but not normalised. `classes`
    names the outputs in order; the default is "0", "1" and so on.

    `task` says what the outputs mean: "classification", "binary", "multi-label", "regression", "segmentation",
    "detection" or your own `Task`. `inputs` says which changes keep a label: "photos", "glyphs", "spectrograms" or
    "signals". `features` names the layer whose output describes an image; by default that is the input of the last
    layer. `output` is the key or the position of the answer, where `net` returns several tensors that could be it.

    A network in half or double precision is the exception: it runs as a float32 copy.
    """

    def __init__(
        self,
        net: nn.Module,
        *,
        example: Tensor | None = None,
        classes: Sequence[str] | None = None,
        preprocessing: Preprocessing | None = None,
        task: str | Task | None = None,
        inputs: str | None = None,
        features: str | None = None,
        output: Key = None,
        _description: Description | None = None,
    ) -> None:
        given = Given(classes=classes, task=task, inputs=inputs, features=features, output=output)
        super().__init__(net, example, preprocessing, given, _description or Description())
        # Replaced whole and never edited, so a shallow copy of the model is a snapshot of its domains.
        self._domains: Mapping[str, Domain] = {SOURCE: Domain()}
        self._views = Views()

    @property
    def domains(self) -> tuple[str, ...]:
        """The name "source", and then the added names."""
        return tuple(self._domains)

    def add(self, name: str, adapter: Adapter | None = None) -> None:
        """Add a domain that starts out equal to the source.

        Args:
            name: A name that is not taken, and is neither "source" nor "auto".
            adapter: The kind of adapter, by default `Norm()`.

        Example:
            >>> model.add("field", acclimate.Transfer(rank=4))
        """
        self.put(name, Domain(self.built(Norm() if adapter is None else adapter)), new=True)

    def remove(self, name: str) -> None:
        """Remove a domain and its adapter."""
        with _changing:
            self.adapter(name)
            self._domains = {other: domain for other, domain in self._domains.items() if other != name}

    def __contains__(self, name: object) -> bool:
        return name in self.domains

    def __getitem__(self, name: str) -> nn.Module:
        """The domain's network, in evaluation mode: the same class, inputs and outputs as `net`."""
        return self._views.public(self.net, self.domain(name), casts_inputs=bool(self.dtypes))

    @torch.no_grad()
    def predict(self, images: Tensor | np.ndarray, domain: str | Sequence[str] = SOURCE) -> Any:
        """Return the task's predictions, such as class probabilities. A detector gives a dictionary for each image.

        Args:
            images: A batch, as uint8 or from 0 to 1. A detector also takes a list of images of any sizes.
            domain: One name, a name for each image, or "auto" to `route` each image.

        Example:
            >>> classes = model.predict(images, "field").argmax(1)
        """
        now = copy.copy(self)
        if self.task.inference.one_by_one(images):
            each = _name_each(domain, len(images))
            return [now.predict(as_array(image)[None], name)[0] for image, name in zip(images, each, strict=True)]
        batch = self.batch(images)
        names = now.names_for(batch, domain)
        now.check_base(names)
        outputs = now.outputs(to_unit(batch.to(self.device)), names)
        return self.task.inference.returned(self.task.predict(check_outputs(outputs, names)))

    def route(self, images: Tensor | np.ndarray) -> list[str]:
        """Return the domain that each of a batch of `images` looks most like, or "source" if it looks like none."""
        return self.names_for(self.batch(images), AUTO)

    def fold(self, name: str) -> nn.Module:
        """Return an independent copy of `net`, in evaluation mode, with the adapter of the domain `name` merged in.

        No weight can hold a `Filter`, so for that kind the result is `nn.Sequential(filter, net)`.

        Example:
            >>> torch.save(model.fold("field").state_dict(), "field.pth")
        """
        front, plain = self.folded(name)
        plain = self.as_given(plain)
        return plain if front is None else nn.Sequential(OrderedDict(filter=front, net=plain)).eval()

    def to(self, device: torch.device | str) -> Self:
        """Move the network and all adapters, in place."""
        for module in (self.net, *(d.adapter for d in self._domains.values() if d.adapter is not None)):
            module.to(device)
        return self

    def save(self, path: PathLike) -> None:
        """Save the shared weights with the task, class names and preprocessing. Adapters have their own files."""
        if self.backbone.rivals:
            self.check_trained()
        saving.save_model(self, self.domain(SOURCE), path)

    def save_adapter(self, name: str, path: PathLike) -> None:
        """Save one domain's adapter. The file loads only onto these weights."""
        now = copy.copy(self)
        now.check_base([name], thorough=True)
        saving.save_adapter(now, now.domain(name), now.adapter(name), path)

    def load_adapter(self, path: PathLike, name: str | None = None) -> str:
        """Add a saved adapter as a domain, and return the domain's name.

        Args:
            path: A file from `save_adapter` or `adapt`, made for these weights.
            name: The domain's name, by default the file's stem.

        Example:
            >>> model.predict(images, model.load_adapter("field.safetensors"))
        """
        name = Path(path).stem if name is None else name
        self.put(name, saving.read_adapter(self, path), new=True)
        return name

    def __repr__(self) -> str:
        net = self.origin.net or type(self.net).__name__
        return f"Adaptable({net}, {self.task.name}, {len(self.classes)} classes, domains: {listing(self.domains)})"

    # The rest is how the package's other modules reach a model. It is not part of the public API.

    def domain(self, name: str) -> Domain:
        domains = self._domains
        if name not in domains:
            raise InputError(f"Unknown domain '{name}'. The domains are: {listing(domains)}.")
        return domains[name]

    def adapter(self, name: str) -> Adapter:
        if (adapter := self.domain(name).adapter) is None:
            raise InputError(f"'{SOURCE}' is the network itself and has no adapter of its own.")
        return adapter

    @torch.no_grad()
    def folded(self, name: str) -> tuple[nn.Module | None, nn.Module]:
        """Return copies of the adapter's `front`, and of the network in float32 with the rest of it merged in."""
        self.check_base([name])
        domain = self.domain(name)
        plain = copied(self.net)
        plain.eval()
        own = domain.tensors()
        for key, tensor in all_tensors(plain).items():
            # The default layout, which every serialiser takes.
            tensor.data = own.get(key, tensor).detach().clone(memory_format=torch.contiguous_format)
        if domain.adapter is None:
            return None, plain
        domain.adapter.fold(plain)
        temperature.fold(plain, own)
        return copy.deepcopy(domain.adapter.front()), plain

    def digest(self, name: str) -> str:
        """Return the hash of a domain's adapter tensors."""
        return digest(self.adapter(name).saved())

    def adapted(self, names: Sequence[str] | str | None) -> list[str]:
        """The named domains, each of which must have an adapter; by default all that do."""
        if names is None:
            return list(self.domains[1:])
        names = [names] if isinstance(names, str) else names
        return [name for name in dict.fromkeys(names) if self.adapter(name) is not None]

    def check_free(self, name: str, replacing: bool = False) -> None:
        if not name or name in (AUTO, SOURCE):
            raise InputError(f"The domain name '{name}' is reserved; choose another.")
        if name in self and not replacing:
            raise InputError(
                f"The domain name '{name}' is taken. Choose another, call model.remove({name!r}) first, or give "
                "adapt replace=True, which keeps the old adapter until the new one is ready."
            )

    def put(self, name: str, domain: Domain, new: bool = False) -> None:
        with _changing:
            if new:
                self.check_free(name)
            self._domains = {**self._domains, name: domain}

    def update(self, name: str, **fields: Any) -> None:
        with _changing:
            self.put(name, replace(self.domain(name), **fields))

    def view(self, name: str, own: Mapping[str, Tensor] | None = None, trained: Collection[str] = ()) -> nn.Module:
        return self.domain(name).view(self.net, own, trained)

    @torch.inference_mode(False)
    def on(self, device: torch.device) -> Self:
        """A snapshot on `device`. Other threads may be using this model, so it is copied there and not moved."""
        if device == self.device:
            return copy.copy(self)
        return copy.deepcopy(self, {id(self.net): copied(self.net)}).to(device)

    def bare(self) -> Self:
        """An independent copy of the shared weights, without adapters or any record of their training."""
        twin = self.with_net(copied(self.net))
        twin._domains = {SOURCE: Domain()}
        return twin

    def with_net(self, net: nn.Module) -> Self:
        """A snapshot that runs `net`, which is a copy or a view of this model's network."""
        twin = copy.copy(self)
        twin.net = net
        twin._views = Views()
        return twin

    def check_base(self, names: Iterable[str], thorough: bool = False) -> None:
        """Refuse domains whose base has been changed in place."""
        stamps = {stamp.weights: (name, stamp) for name in set(names) if (stamp := self.domain(name).stamp)}
        for name, stamp in stamps.values():
            if not stamp.fits(self.net, thorough):
                raise InputError(
                    f"The network's weights have changed since '{name}' was fitted, so it is an adapter for another "
                    f"base model. Restore them, or adapt again under a new name, with start='{name}' to save time."
                )

    def names_for(self, batch: Tensor, domain: str | Sequence[str]) -> list[str]:
        if not isinstance(domain, str) or domain != AUTO:
            return _name_each(domain, len(batch))
        domains = self._domains
        signatures = {name: record.signature for name, record in domains.items() if record.signature}
        if unseen := [name for name in domains if name not in (SOURCE, *signatures)]:
            raise InputError(f"Routing needs to know each domain's images, and {listing(unseen)} has seen none.")
        if len(domains) == 1:
            return [SOURCE] * len(batch)
        return route(self.task.inference.window(to_unit(batch.cpu())), signatures, SOURCE)

    def mixed(self, names: Sequence[str]) -> Mixed | None:
        """Return a network that runs a batch with all these domains in one pass, or None if that is not possible."""
        mixed = self._views.mixed(self.net, self.backbone, self.inputs.shape, self.device)
        return mixed if mixed is not None and mixed.covers([self.domain(name).tensors() for name in names]) else None

    def outputs(self, images: Tensor, names: Sequence[str]) -> Tensor:
        """The network's outputs for whole images, each under the domain that `names` gives it."""
        if not len(images):
            return images.new_empty(0, self.backbone.width)
        return self.task.inference.outputs(partial(self.run, names), images)

    def run(self, names: Sequence[str], images: Tensor) -> Tensor:
        """Run one forward pass on uint8 or 0..1 images from any device, each under its domain in `names`."""
        inputs = normalise(to_unit(images.to(self.device)), self.preprocessing)
        return self.task.inference.forward(partial(self._by_domain, names), self.backbone.prepared(inputs))

    def _by_domain(self, names: Sequence[str], inputs: Tensor) -> Tensor:
        present = {name: self.domain(name) for name in names}
        if len(present) == 1:
            return self.backbone.run(self._views.serving(self.net, self.backbone, present[names[0]]), inputs)
        positions = {name: position for position, name in enumerate(present)}
        rows = sent(torch.tensor([positions[name] for name in names]), inputs.device)
        if (mixed := self.mixed(list(present))) is not None:
            return mixed(inputs, rows, mixed.tables([domain.tensors() for domain in present.values()]))
        views = [self._views.serving(self.net, self.backbone, domain) for domain in present.values()]
        grouped = torch.cat([self.backbone.run(view, inputs[rows == row]) for row, view in enumerate(views)])
        return grouped[rows.argsort(stable=True).argsort()]


def _name_each(domain: str | Sequence[str], images: int) -> list[str]:
    names = [domain] * images if isinstance(domain, str) else list(domain)
    if len(names) != images:
        raise InputError(f"Got {len(names)} domain names for {images} images.")
    return names
