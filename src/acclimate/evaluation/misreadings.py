"""Tests of the whole chain from a file to an answer, which catch what no reader can."""

from acclimate.data.images import Images
from acclimate.engine.runtime import Runtime
from acclimate.model import Adaptable


def stop_if_misread(model: Adaptable, images: Images, runtime: Runtime) -> None:
    """Refuse data that is clearly read in another way than the model expects."""
