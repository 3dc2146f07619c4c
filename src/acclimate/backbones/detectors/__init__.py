"""Families of detectors. Each knows how its publisher resizes a photo, decodes boxes and computes a loss."""

from torch import nn

from acclimate.backbones.detectors.centernet import CenterNet, CenterNetFamily
from acclimate.backbones.detectors.family import Family
from acclimate.backbones.detectors.hugging_face import HuggingFace
from acclimate.backbones.detectors.vision import Torchvision
from acclimate.backbones.detectors.yolo import Yolo


def family_of(net: nn.Module) -> Family | None:
    """Return the network's detector family, or None if it is not a known detector. No library is imported to tell."""
    if isinstance(net, CenterNet):
        return CenterNetFamily(net)
    return next((family(net) for family in (Torchvision, HuggingFace, Yolo) if family.recognises(net)), None)
