"""Adapt a trained vision network to new domains with small adapters."""

import lazy_loader

# The names of __init__.pyi, each imported on first use, so that `acclimate --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
