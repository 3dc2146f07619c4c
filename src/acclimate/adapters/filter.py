"""A small image filter in front of the network, for pixel noise that no normalisation layer can undo."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from acclimate.adapters.norm import Norm
from acclimate.adapters.weighted import Weighted
from acclimate.backbones.layers import own_tensors
from acclimate.backbones.views import make_view
from acclimate.data.preprocessing import Preprocessing, normalise
from acclimate.support.errors import InputError
from acclimate.support.schema import Schema

GAIN = 4.0  # lets the certainty and the strength cross their range within a short run
LEAST_CERTAINTY = 1e-3


class Options(Schema):
    width: int = Field(ge=1, le=256)


class InputFilter(nn.Module):
    """Normalised convolution (Knutsson and Westin 1993) with a learnt certainty, plus a learnt residual.

        w = σ(g(z))        m = Σ₃ₓ₃ w·z / Σ₃ₓ₃ w        e = (1 − w)(m − z)        z ← z + s·e + f(z + e, w)

    z is the image from −2 (black) to 2 (white), whatever the network's own units, in which `grey` and `unit` are.
    Convolutions alone would need many more weights to ignore an outlier, since that takes a product.
    """

    grey: Tensor
    unit: Tensor

    def __init__(self, channels: int, width: int, preprocessing: Preprocessing | None) -> None:
        super().__init__()
        black, white = normalise(torch.arange(2.0).view(2, 1, 1, 1).expand(2, channels, 1, 1), preprocessing)
        self._bgr = preprocessing is not None and preprocessing.bgr
        self.register_buffer("grey", (black + white) / 2)
        self.register_buffer("unit", (white - black) / 4)
        self.strength = nn.Parameter(torch.zeros(channels, 1, 1))
        self.certainty = nn.Sequential(_conv(channels, width, 3), nn.ReLU(), _conv(width, channels, 1))
        self.hidden = nn.Sequential(_conv(2 * channels, width, 3), nn.ReLU(), _conv(width, width, 1), nn.ReLU())
        self.residual = _conv(width, channels, 3)

    def forward(self, images: Any) -> Any:
        if not isinstance(images, Tensor):
            return [self(image[None])[0] for image in images]  # as torchvision's detectors take them
        return (images + self.unit * self._change((images - self.grey) / self.unit)).to(images.dtype)

    def on_pixels(self, images: Tensor) -> Tensor:
        """Filter images from 0 to 1, as they are before the model's normalisation."""
        if self._bgr:
            return images + self._change(4 * images.flip(1) - 2).flip(1) / 4
        return images + self._change(4 * images - 2) / 4

    def _change(self, z: Tensor) -> Tensor:
        with torch.autocast(z.device.type, enabled=False):
            certainty = (GAIN * self.certainty(z)).sigmoid() + LEAST_CERTAINTY
            mean = F.avg_pool2d(certainty * z, 3, 1, 1) / F.avg_pool2d(certainty, 3, 1, 1)
            error = (1 - certainty) * (mean - z)
            return GAIN * self.strength * error + self.residual(self.hidden(torch.cat([z + error, certainty], dim=1)))


def _conv(inputs: int, outputs: int, side: int) -> nn.Module:
    """Return a convolution of zeros. Only training draws random weights, under its own seed."""
    layer = nn.utils.skip_init(nn.Conv2d, inputs, outputs, side, padding=side // 2)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Filter(Weighted):
    """A filter of about a thousand weights in front of the network, beside a `Norm`. It starts as the identity.

    `width` is the number of channels in its hidden layers. The other options are those of the `Norm`.

    Example:
        >>> acclimate.adapt(model, "grainy", "grainy", method="denoise", kind=acclimate.Filter())
    """

    kind = "filter"
    factor_rate = 1e-2

    def __init__(
        self,
        *,
        width: int = 8,
        affine: bool = True,
        statistics: bool = True,
        include: Sequence[str] = ("*",),
        exclude: Sequence[str] = (),
        head: bool | Literal["bias"] = False,
    ) -> None:
        super().__init__(affine, include, exclude)
        self._norm = Norm(affine=affine, statistics=statistics, include=include, exclude=exclude, head=head)
        self._width = Options.parse({"width": width}, "Filter").width

    def build_front(self, net: nn.Module, shape: Sequence[int], preprocessing: Preprocessing | None) -> None:
        if len(shape) != 3:
            raise InputError("A filter adapter needs a network that takes images.")
        # It is kept under a layer that has no children to run, as a Sequential would run one of its own.
        path, layer = next((path, layer) for path, layer in net.named_modules() if "weight" in own_tensors(layer))
        self._paths.append(path)
        self._layers.append(InputFilter(shape[0], self._width, preprocessing).to(own_tensors(layer)["weight"].device))

    def build(self, net: nn.Module, head: str | None) -> None:
        self._norm.build(net, head)

    def options(self) -> dict[str, Any]:
        return self._norm.options() | {"width": self._width}

    def front(self) -> InputFilter:
        return cast(InputFilter, self._layers[0])

    def bind(self, view: nn.Module, own: Mapping[str, Tensor]) -> None:
        [path] = self._paths
        view.get_submodule(path).add_module(self.kind, make_view(self.front(), self._of(path, own)))
        view.register_forward_pre_hook(partial(_filtered, path), with_kwargs=True)

    def start(self, net: nn.Module, joint: bool) -> None:
        """Draw the hidden layers, if they are new. The strength and the residual stay zero, so nothing changes yet."""
        for layer in (*self.front().certainty, *self.front().hidden):
            if isinstance(layer, nn.Conv2d) and not layer.weight.any():
                layer.reset_parameters()


def _filtered(path: str, view: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Filter the first argument, or the keyword under which Hugging Face's networks take their images."""
    front = view.get_submodule(path).get_submodule(Filter.kind)
    if args:
        return (front(args[0]), *args[1:]), options
    name = "pixel_values" if "pixel_values" in options else next(iter(options))
    return args, options | {name: front(options[name])}
