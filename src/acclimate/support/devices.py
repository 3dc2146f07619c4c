"""Copies between devices."""

import torch
from torch import Tensor


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, without waiting for the work that is queued there.

    CUDA has read the host's memory by the time the call returns. mps reads it later, when a temporary may be gone, and
    a copy to the host may not have arrived, so those wait.
    """
    return tensor.to(device, non_blocking=device.type not in ("mps", "cpu"))
