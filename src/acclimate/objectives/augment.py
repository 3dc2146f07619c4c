"""Random changes that keep an image's class, drawn for a whole batch at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.errors import InputError


def augment(images: Tensor) -> Tensor:
    """The augmentation of French et al. (2018) for N×C×H×W images from 0 to 1. It never mirrors.

    Half the images are inverted. Each is warped by I + N(0, 0.1²) and shifted by up to a sixteenth of its side
    (2 of 32 pixels), and gets noise of a tenth of its own standard deviation.
    """
    if images.ndim != 4:
        raise InputError("Augmentation needs images of shape N×C×H×W.")
    n, device = len(images), images.device
    matrix = torch.eye(2, device=device) + 0.1 * torch.randn(n, 2, 2, device=device)
    shift = (2 * torch.rand(n, 2, 1, device=device) - 1) / 8  # coordinates span 2
    grid = F.affine_grid(torch.cat([matrix, shift], dim=2), list(images.shape), align_corners=False)
    warped = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    warped = torch.where(torch.rand(n, 1, 1, 1, device=device) < 0.5, 1 - warped, warped)
    return warped + 0.1 * warped.std((1, 2, 3), keepdim=True) * torch.randn_like(warped)
