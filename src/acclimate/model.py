"""One network, many domains."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from acclimate import formats
from acclimate.adapters import Adapter, Norm, make_adapter
from acclimate.core import SOURCE
from acclimate.core.mixed import Mixed, mix
from acclimate.core.outputs import logits_of, probe
from acclimate.core.sites import all_tensors
from acclimate.core.views import check_viewable, make_view
from acclimate.data.labels import numerals
from acclimate.data.loading import check_finite
from acclimate.data.preprocessing import Preprocessing, normalise, to_unit
from acclimate.data.readers.memory import as_inputs
from acclimate.data.signature import Signature, route
from acclimate.errors import InputError, listing
from acclimate.files import PathLike

AUTO = "auto"


class Adaptable:
    """A classifier with named domains, each of which owns a small adapter over the shared weights.

    `net` is wrapped, not edited or copied. The domain "source" is `net` itself. Give `preprocessing`, or an
    `example` batch such as `net` takes, in which case inputs are resized to it but not normalised. `classes`
    names the outputs in order; the default is "0", "1" and so on.
    """

    def __init__(
        self,
        net: nn.Module,
        *,
        example: Tensor | None = None,
        classes: Sequence[str] | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        check_viewable(net)
        if example is None:
            if preprocessing is None:
                raise InputError("Give an example batch or a Preprocessing, to say what the network takes.")
            example = torch.zeros(2, preprocessing.channels, *preprocessing.size)
        if preprocessing is None and example.ndim == 4 and example.shape[1] in (1, 3):
            shape = {"channels": example.shape[1], "size": example.shape[2:]}
            preprocessing = Preprocessing.parse(shape, "The example")
        self.net = net
        self.preprocessing = preprocessing
        self._input_shape = tuple(example.shape[1:])
        self._probe = probe(make_view(net, {}), to_unit(example[:2]).to(self.device))
        self.classes = numerals(self._probe.classes) if classes is None else tuple(map(str, classes))
        if not len(self.classes) == len(set(self.classes)) == self._probe.classes:
            raise InputError(
                f"The network has {self._probe.classes} outputs, so it needs as many distinct class names; "
                f"got {listing(self.classes)}."
            )
        self._net_name: str | None = None
        self._net_config: dict[str, Any] | None = None
        self._factory: str | None = None
        self._generic = False  # whether the head is a hub's, and says nothing about the user's classes
        self._signatures: dict[str, Signature] = {}
        self._mixes: dict[tuple[str, ...], tuple[object, Mixed | None]] = {}
        self._adapters: dict[str, Adapter] = {}
        self._training: dict[str, dict[str, Any]] = {}  # how each domain was trained; saved with it
        self._views: dict[str, tuple[list[int], nn.Module]] = {}

    @property
    def domains(self) -> tuple[str, ...]:
        return (SOURCE, *self._adapters)

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self.net.parameters()), torch.device("cpu"))

    def add(self, name: str, adapter: Adapter | None = None) -> None:
        """Add a domain that starts out equal to the source. The default adapter is `Norm()`."""
        self._check_free(name)
        # A copy, so that one Norm() given to two domains cannot tie them together.
        adapter = Norm() if adapter is None else copy.deepcopy(adapter)
        adapter.build(self.net, self._probe.head)
        self._adapters[name] = adapter

    def remove(self, name: str) -> None:
        self._adapter(name)
        for table in (self._adapters, self._training, self._signatures, self._views):
            table.pop(name, None)
        self._mixes.clear()

    def __contains__(self, name: object) -> bool:
        return name in self.domains

    def __getitem__(self, name: str) -> nn.Module:
        """The domain's network, in evaluation mode: the same class, inputs and outputs as `net`."""
        # Moving or casting the network gives it new storage, which older views would not see.
        storage = [tensor.data_ptr() for tensor in (*self.net.parameters(), *self.net.buffers())]
        cached = self._views.get(name)
        if cached is None or cached[0] != storage:
            cached = self._views[name] = (storage, self._view(name))
        return cached[1]

    @torch.no_grad()
    def predict(self, images: Tensor | np.ndarray, domain: str | Sequence[str] = SOURCE) -> Tensor:
        """Class probabilities N×K for a batch of uint8 or 0..1 images, with one domain, one an image, or "auto"."""
        batch = self._batch(images)
        return self._logits(batch.to(self.device), self._names(batch, domain)).softmax(1)

    def route(self, images: Tensor | np.ndarray) -> list[str]:
        """The domain that each image looks most like, or "source" if it looks like none."""
        return self._names(self._batch(images), AUTO)

    @torch.no_grad()
    def fold(self, name: str) -> nn.Module:
        """An independent copy of `net`, in evaluation mode, with the domain's tensors written into it."""
        own = self._own(name)
        plain = copy.deepcopy(self.net).eval()
        for key, tensor in all_tensors(plain).items():
            # The default layout, which every serialiser takes.
            tensor.data = own.get(key, tensor).detach().clone(memory_format=torch.contiguous_format)
        if name != SOURCE:
            self._adapter(name).fold(plain)
        return plain

    def to(self, device: torch.device | str) -> Self:
        for module in (self.net, *self._adapters.values()):
            module.to(device)
        return self

    def save(self, path: PathLike) -> None:
        """Save the shared weights with the class names and preprocessing. Adapters have their own files."""
        header = formats.ModelHeader(
            net=self._net_name,
            config=self._net_config,
            factory=self._factory,
            classes=self.classes,
            input_shape=self._input_shape,
            preprocessing=self.preprocessing,
            training=self._training.get(SOURCE, {}),
            signature=self._signatures.get(SOURCE),
        )
        formats.write(path, header, self.net.state_dict())

    def save_adapter(self, name: str, path: PathLike) -> None:
        adapter = self._adapter(name)
        header = formats.AdapterHeader(
            kind=adapter.kind,
            options=adapter.options(),
            base=formats.fingerprint(self.net),
            net=self._net_name,
            training=self._training.get(name, {}),
            signature=self._signatures.get(name),
        )
        formats.write(path, header, adapter.saved())

    def load_adapter(self, path: PathLike, name: str | None = None) -> str:
        """Add a saved adapter as the domain `name`, by default the file's stem, and return that name."""
        header, tensors = formats.read(path, formats.AdapterHeader)
        name = Path(path).stem if name is None else name
        self._check_free(name)
        mine = formats.fingerprint(self.net)
        if header.base != mine:
            raise InputError(
                f"{path} is an adapter for another base model ({header.net or 'custom'} {header.base[:12]}), not "
                f"for this one ({self._net_name or 'custom'} {mine[:12]}). Use that model, or adapt this one."
            )
        try:
            adapter = make_adapter(header.kind, header.options)
            adapter.build(self.net, self._probe.head)
            adapter.restore(tensors)
        except (InputError, TypeError) as error:
            raise InputError(f"Cannot load {path}: {error}") from error
        self._adapters[name], self._training[name] = adapter, header.training
        if header.signature:
            self._signatures[name] = header.signature
        return name

    def __repr__(self) -> str:
        net = self._net_name or type(self.net).__name__
        return f"Adaptable({net}, {len(self.classes)} classes, domains: {listing(self.domains)})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_views": {}, "_mixes": {}}

    def _put(self, name: str, adapter: Adapter, training: dict[str, Any]) -> None:
        """Replace the domain's adapter by a copy of another, which is built if it is new."""
        adapter = copy.deepcopy(adapter)
        if not adapter.tensors():
            adapter.build(self.net, self._probe.head)
        self._adapters[name], self._training[name] = adapter, training
        self._views.pop(name, None)
        self._mixes.clear()

    def _batch(self, images: Tensor | np.ndarray) -> Tensor:
        batch = to_unit(as_inputs(images, self.preprocessing))
        check_finite(batch, "The batch", range(len(batch)))
        return batch

    def _names(self, batch: Tensor, domain: str | Sequence[str]) -> list[str]:
        if isinstance(domain, str) and domain == AUTO:
            if unsigned := [name for name in self._adapters if name not in self._signatures]:
                raise InputError(f"Routing needs to know each domain's images, and {listing(unsigned)} has seen none.")
            return route(batch, self._signatures, SOURCE) if self._adapters else [SOURCE] * len(batch)
        names = [domain] * len(batch) if isinstance(domain, str) else list(domain)
        if len(names) != len(batch):
            raise InputError(f"Got {len(names)} domain names for {len(batch)} images.")
        return names

    def _logits(self, images: Tensor, names: Sequence[str]) -> Tensor:
        present = dict.fromkeys(names)
        for name in present.keys() - {SOURCE}:
            self._adapter(name)
        batch = normalise(images, self.preprocessing)
        if self._probe.channels_last:
            batch = batch.contiguous(memory_format=torch.channels_last)
        domains = self.domains
        if len(present) > 1 and (mixed := self._mixed(domains)) is not None:
            positions = {name: position for position, name in enumerate(domains)}
            return mixed(batch, torch.tensor([positions[name] for name in names], device=batch.device)).float()
        logits = batch.new_empty(len(batch), len(self.classes))
        for name in present:
            rows = [row for row, other in enumerate(names) if other == name]
            logits[rows] = logits_of(self[name](batch if len(present) == 1 else batch[rows])).float()
        return logits

    def _mixed(self, domains: Sequence[str]) -> Mixed | None:
        """The domains as one network, if they allow it. It copies their tensors, so training must clear `_mixes`."""
        state = [(tensor.data_ptr(), tensor._version) for tensor in (*self.net.parameters(), *self.net.buffers())]
        cached = self._mixes.get(tuple(domains))
        if cached is None or cached[0] != state:
            example = torch.linspace(0, 1, math.prod(self._input_shape), device=self.device).view(1, *self._input_shape)
            cached = (state, mix(self.net, [self._own(name) for name in domains], example))
            self._mixes = {tuple(domains): cached}
        return cached[1]

    def _view(self, name: str, own: Mapping[str, Tensor] | None = None, trained: Collection[str] = ()) -> nn.Module:
        """A new, private view of the domain. See `make_view`."""
        own = self._own(name) if own is None else own
        view = make_view(self.net, own, trained)
        if name != SOURCE:
            self._adapter(name).bind(view, own)
        return view

    def _own(self, name: str) -> dict[str, Tensor]:
        """The tensors that the domain puts in place of the network's."""
        return {} if name == SOURCE else self._adapter(name).tensors()

    def _adapter(self, name: str) -> Adapter:
        if name == SOURCE:
            raise InputError(f"'{SOURCE}' is the network itself and has no adapter of its own.")
        if name not in self._adapters:
            raise InputError(f"Unknown domain '{name}'. The domains are: {listing(self.domains)}.")
        return self._adapters[name]

    def _check_free(self, name: str) -> None:
        if not name or name == AUTO or name in self:
            raise InputError(f"The domain name '{name}' is taken or reserved; choose another.")
