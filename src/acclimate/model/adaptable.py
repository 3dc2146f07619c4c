"""One network, many domains."""

import copy
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.adapters import Adapter, Norm
from acclimate.backbones.layers import all_tensors
from acclimate.backbones.mixed import Mixed
from acclimate.backbones.outputs import check_outputs
from acclimate.backbones.probing import probe
from acclimate.backbones.views import check_viewable, copied, make_view
from acclimate.core.canvas import Canvas, Piece, enlarged
from acclimate.data.batches import as_inputs, check_finite
from acclimate.data.preprocessing import Preprocessing, conform, normalise, to_unit
from acclimate.model import saving
from acclimate.model.caches import Views
from acclimate.model.domain import Domain, Origin
from acclimate.model.stamp import Meaning
from acclimate.summaries.signature import MIN_SIDE, route
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, listing
from acclimate.support.files import PathLike
from acclimate.tasks import Inputs, Task, task_for

AUTO = "auto"
_changing = threading.RLock()  # writers of a table of domains take turns; readers need not


class Adaptable:
    """A network with named domains, each of which owns a small adapter over the shared weights.

    `net` is wrapped, not edited or copied. The domain "source" is `net` itself. Give `preprocessing`, or an
    `example` batch such as `net` takes, in which case inputs are resized to it but not normalised. `classes`
    names the outputs in order; the default is "0", "1" and so on.

    `task` says what the outputs mean: "classification", "binary", "multi-label", "regression", "segmentation" or your
    own `Task`. `inputs` says which changes keep a label: "photos", "glyphs", "spectrograms" or "signals". `features`
    names the layer whose output describes an image; by default that is the input of the last layer.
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
    ) -> None:
        check_viewable(net)
        if example is None:
            if preprocessing is None:
                raise InputError("Give an example batch or a Preprocessing, to say what the network takes.")
            example = torch.zeros(2, preprocessing.channels, *preprocessing.size)
        if preprocessing is None and example.ndim == 4 and example.shape[1] in (1, 3):
            shape = {"channels": example.shape[1], "size": example.shape[2:]}
            preprocessing = Preprocessing.parse(shape, "The example")
        self.net, self.preprocessing, self.origin = net, preprocessing, Origin()
        self.inputs = Inputs.of(tuple(example.shape[1:]), inputs)
        found = probe(net, to_unit(example[:1]).to(self.device), features)
        self.task = task_for(task, found.outputs)
        if found.spatial != self.task.spatial and self.task.name != Task.name:
            wanted = "maps N×K×H×W" if self.task.spatial else "a row of outputs an image"
            given = "maps. Is its task segmentation?" if found.spatial else "a row an image."
            raise InputError(f"The task '{self.task.name}' needs {wanted}, and the network gives {given}")
        if self.task.spatial:
            if example.ndim != 4:
                raise InputError(f"Segmentation takes images N×C×H×W, and the example has {tuple(example.shape)}.")
            with torch.no_grad():
                found = replace(found, canvas=Canvas.of(make_view(net, {}), to_unit(example).to(self.device)))
            self.preprocessing = preprocessing and preprocessing.model_copy(update={"crop": None, "order": "crop"})
        self.probe = found if self.task.takes_logits else replace(found, activation=None)
        self.classes = self.task.class_names(classes, found.outputs)
        # Replaced whole and never edited, so a shallow copy of the model is a snapshot of its domains.
        self._domains: Mapping[str, Domain] = {SOURCE: Domain()}
        self._views = Views()

    @property
    def domains(self) -> tuple[str, ...]:
        return tuple(self._domains)

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self.net.parameters()), torch.device("cpu"))

    def add(self, name: str, adapter: Adapter | None = None) -> None:
        """Add a domain that starts out equal to the source. The default adapter is `Norm()`."""
        self.put(name, Domain(self.built(Norm() if adapter is None else adapter)), new=True)

    def remove(self, name: str) -> None:
        with _changing:
            self.adapter(name)
            self._domains = {other: domain for other, domain in self._domains.items() if other != name}

    def __contains__(self, name: object) -> bool:
        return name in self.domains

    def __getitem__(self, name: str) -> nn.Module:
        """The domain's network, in evaluation mode: the same class, inputs and outputs as `net`."""
        return self._views.lent(self.net, self.domain(name))

    @torch.no_grad()
    def predict(self, images: Tensor | np.ndarray, domain: str | Sequence[str] = SOURCE) -> Tensor:
        """The task's predictions for a batch of uint8 or 0..1 images, with one domain, one an image, or "auto"."""
        now, batch = copy.copy(self), self.batch(images)
        names = now.names_for(batch, domain)
        now.check_base(names)
        return self.task.predict(check_outputs(now.outputs(batch.to(self.device), names), names))

    def route(self, images: Tensor | np.ndarray) -> list[str]:
        """The domain that each image looks most like, or "source" if it looks like none."""
        return self.names_for(self.batch(images), AUTO)

    @torch.no_grad()
    def fold(self, name: str) -> nn.Module:
        """An independent copy of `net`, in evaluation mode, with the domain's tensors written into it."""
        self.check_base([name])
        domain, plain = self.domain(name), copied(self.net)
        plain.eval()
        own = domain.tensors()
        for key, tensor in all_tensors(plain).items():
            # The default layout, which every serialiser takes.
            tensor.data = own.get(key, tensor).detach().clone(memory_format=torch.contiguous_format)
        if domain.adapter is not None:
            domain.adapter.fold(plain)
        return plain

    def to(self, device: torch.device | str) -> Self:
        for module in (self.net, *(d.adapter for d in self._domains.values() if d.adapter is not None)):
            module.to(device)
        return self

    def save(self, path: PathLike) -> None:
        """Save the shared weights with the task, class names and preprocessing. Adapters have their own files."""
        saving.save_model(self, path)

    def save_adapter(self, name: str, path: PathLike) -> None:
        saving.save_adapter(copy.copy(self), name, path)

    def load_adapter(self, path: PathLike, name: str | None = None) -> str:
        """Add a saved adapter as the domain `name`, by default the file's stem, and return that name."""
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

    def adapted(self, names: Sequence[str] | str | None) -> list[str]:
        """The named domains, each of which must have an adapter; by default all that do."""
        names = self.domains[1:] if names is None else [names] if isinstance(names, str) else names
        return [name for name in dict.fromkeys(names) if self.adapter(name) is not None]

    def check_free(self, name: str) -> None:
        if not name or name == AUTO or name in self:
            raise InputError(f"The domain name '{name}' is taken or reserved; choose another.")

    def put(self, name: str, domain: Domain, new: bool = False) -> None:
        with _changing:
            if new:
                self.check_free(name)
            self._domains = {**self._domains, name: domain}

    def update(self, name: str, **fields: Any) -> None:
        with _changing:
            self.put(name, replace(self.domain(name), **fields))

    @torch.inference_mode(False)
    def built(self, adapter: Adapter) -> Adapter:
        """A copy with tensors for this network. One adapter given to two domains therefore cannot tie them."""
        adapter = copy.deepcopy(adapter)
        if not adapter.tensors():
            adapter.build(self.net, self.probe.last_linear)
        return adapter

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
        twin = copy.copy(self)
        twin.net, twin._domains, twin._views = copied(self.net), {SOURCE: Domain()}, Views()
        return twin

    @property
    def meaning(self) -> Meaning:
        return Meaning.of(self.classes, self.preprocessing)

    def check_base(self, names: Iterable[str], thorough: bool = False) -> None:
        """Refuse domains whose base has been changed in place."""
        stamps = {stamp.weights: (name, stamp) for name in set(names) if (stamp := self.domain(name).stamp)}
        for name, stamp in stamps.values():
            if not stamp.fits(self.net, thorough):
                raise InputError(
                    f"The network's weights have changed since '{name}' was fitted, so it is an adapter for another "
                    f"base model. Restore them, or adapt again under a new name, with start='{name}' to save time."
                )

    def check_trained(self) -> None:
        if self.origin.headless:
            raise InputError(f"{self.origin.net} has no trained head for this task. Give it one: train --head-only.")

    def batch(self, images: Tensor | np.ndarray) -> Tensor:
        self.check_trained()
        batch = to_unit(as_inputs(images, self.preprocessing, resize=not self.task.spatial))
        check_finite(batch, "The batch", range(len(batch)))
        return batch

    @property
    def has_traits(self) -> bool:
        """Whether its inputs are images, whose pixels say which domain they are from."""
        return self.preprocessing is not None and min(self.preprocessing.size) >= MIN_SIDE

    def window_of(self, images: Tensor) -> Tensor:
        """What a segmenter trains on, from the middle of images of any size. Other models' images stay as they are."""
        if self.probe.canvas is None or self.preprocessing is None:
            return images
        if not self.preprocessing.tile:
            return conform(images, self.preprocessing)
        (high, wide), (height, width) = self.probe.canvas.size, images.shape[2:]
        top, left = max(0, height - high) // 2, max(0, width - wide) // 2
        return images[:, :, top : top + high, left : left + wide]

    def names_for(self, batch: Tensor, domain: str | Sequence[str]) -> list[str]:
        if isinstance(domain, str) and domain == AUTO:
            domains = self._domains
            signatures = {name: record.signature for name, record in domains.items() if record.signature}
            if unseen := [name for name in domains if name not in (SOURCE, *signatures)]:
                raise InputError(f"Routing needs to know each domain's images, and {listing(unseen)} has seen none.")
            return route(self.window_of(batch), signatures, SOURCE) if len(domains) > 1 else [SOURCE] * len(batch)
        names = [domain] * len(batch) if isinstance(domain, str) else list(domain)
        if len(names) != len(batch):
            raise InputError(f"Got {len(names)} domain names for {len(batch)} images.")
        return names

    def mixed(self, names: Sequence[str]) -> Mixed | None:
        """One network for all these domains, if they allow it."""
        mixed = self._views.mixed(self.net, self.probe, self.inputs.shape, self.device)
        return mixed if mixed is not None and mixed.covers([self.domain(name).tensors() for name in names]) else None

    def outputs(self, images: Tensor, names: Sequence[str]) -> Tensor:
        """The network's outputs for images from 0 to 1, each under the domain that `names` gives it."""
        if self.probe.canvas is None or not len(images):
            return self._at_once(images, names)
        whole = images.new_empty(len(images), self.probe.outputs, *images.shape[2:])
        for rows, columns, outputs in self.pieces(images, names):
            whole[:, :, rows, columns] = outputs
        return whole

    def pieces(self, images: Tensor, names: Sequence[str]) -> Iterator[Piece]:
        """A segmenter's `outputs`, a tile at a time. The images may be bytes, and on another device."""

        def run(part: Tensor) -> Tensor:
            return self._at_once(to_unit(part.to(self.device)), names)

        assert self.probe.canvas is not None
        if self.preprocessing is None or self.preprocessing.tile:
            return self.probe.canvas.tiled(run, images)
        return enlarged(run(conform(images, self.preprocessing)), *images.shape[2:])

    def _at_once(self, images: Tensor, names: Sequence[str]) -> Tensor:
        present = {name: self.domain(name) for name in names}
        if not present:
            return images.new_empty(0, self.probe.outputs)
        batch = self.probe.prepared(normalise(images, self.preprocessing))
        if len(present) == 1:
            return self.probe.run(self._views.serving(self.net, present[names[0]]), batch)
        positions = {name: position for position, name in enumerate(present)}
        rows = torch.tensor([positions[name] for name in names], device=batch.device)
        tensors = [domain.tensors() for domain in present.values()]
        mixed = self._views.mixed(self.net, self.probe, self.inputs.shape, self.device)
        if mixed is not None and mixed.covers(tensors):
            return mixed(batch, rows, mixed.tables(tensors))
        views = [self._views.serving(self.net, domain) for domain in present.values()]
        grouped = torch.cat([self.probe.run(view, batch[rows == row]) for row, view in enumerate(views)])
        return grouped[rows.argsort(stable=True).argsort()]
