"""One network with its domains, and the files that hold them."""

from acclimate.model.adaptable import AUTO, Adaptable
from acclimate.model.domain import Domain

__all__ = ["AUTO", "Adaptable", "Domain"]
