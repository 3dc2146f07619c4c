"""MaskFormer and Mask2Former as semantic segmenters. Their queries each give a mask and a class."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

FAMILIES = ("maskformer", "mask2former")


def has_queries(config: Any) -> bool:
    return config.model_type in FAMILIES


def as_segmenter(net: Any) -> nn.Module:
    """Make a MaskFormer return `logits` N×K×H×W, by subclassing it in place. A wrapper would rename its tensors."""
    if has_queries(net.config):
        net.__class__ = _with_logits(net.__class__)
    return net


@cache
def _with_logits(kind: Any) -> type:
    def forward(self: nn.Module, pixel_values: Tensor) -> dict[str, Tensor]:
        """Return ln Σ_q P(class | q) · P(pixel in q), whose argmax the publisher's post-processing takes."""
        result = kind.forward(self, pixel_values)
        classes = result.class_queries_logits.softmax(2)[..., :-1]
        return {
            "logits": torch.einsum("nqk,nqhw->nkhw", classes, result.masks_queries_logits.sigmoid()).add(1e-12).log()
        }

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})
