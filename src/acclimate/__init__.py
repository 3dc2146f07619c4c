"""Adapt a trained vision network to new domains with adapters of a few kilobytes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from acclimate.adapters import Norm, Residual, Transfer
    from acclimate.api.adapting import adapt
    from acclimate.api.comparing import compare
    from acclimate.api.drifting import Drift, drift
    from acclimate.api.inspecting import angles, inspect
    from acclimate.api.labelling import label
    from acclimate.api.profiling import profile
    from acclimate.api.scoring import Evaluation, Predictions, evaluate, predict
    from acclimate.api.sites import adapt_sites
    from acclimate.api.training import train
    from acclimate.data.loading import Data
    from acclimate.data.preprocessing import Preprocessing
    from acclimate.engine.loop import fit
    from acclimate.evaluation.adaptation import Adaptation
    from acclimate.evaluation.comparison import Comparison
    from acclimate.methods.online import Online
    from acclimate.model import Adaptable
    from acclimate.model.opening import load
    from acclimate.serving.exporting import export
    from acclimate.serving.server import serve
    from acclimate.studies import study
    from acclimate.studies.demo import run_demo
    from acclimate.support.cache import cache
    from acclimate.support.errors import InputError, TrainingError
    from acclimate.tasks import Task

__all__ = [
    "Adaptable",
    "Adaptation",
    "Comparison",
    "Data",
    "Drift",
    "Evaluation",
    "InputError",
    "Norm",
    "Online",
    "Predictions",
    "Preprocessing",
    "Residual",
    "Task",
    "TrainingError",
    "Transfer",
    "adapt",
    "adapt_sites",
    "angles",
    "cache",
    "compare",
    "drift",
    "evaluate",
    "export",
    "fit",
    "inspect",
    "label",
    "load",
    "predict",
    "profile",
    "run_demo",
    "serve",
    "study",
    "train",
]

# Imported on first use, so that `acclimate --help` does not wait for torch.
_HOMES = {
    "adapters": ["Norm", "Residual", "Transfer"],
    "evaluation.adaptation": ["Adaptation"],
    "api.adapting": ["adapt"],
    "serving.exporting": ["export"],
    "api.inspecting": ["angles", "inspect"],
    "api.comparing": ["compare"],
    "api.drifting": ["Drift", "drift"],
    "api.sites": ["adapt_sites"],
    "serving.server": ["serve"],
    "support.cache": ["cache"],
    "api.labelling": ["label"],
    "evaluation.comparison": ["Comparison"],
    "api.profiling": ["profile"],
    "api.scoring": ["Evaluation", "Predictions", "evaluate", "predict"],
    "api.training": ["train"],
    "data.loading": ["Data"],
    "data.preprocessing": ["Preprocessing"],
    "studies.demo": ["run_demo"],
    "engine.loop": ["fit"],
    "methods.online": ["Online"],
    "support.errors": ["InputError", "TrainingError"],
    "model": ["Adaptable"],
    "model.opening": ["load"],
    "studies": ["study"],
    "tasks": ["Task"],
}


def __getattr__(name: str) -> Any:
    if name == "objectives":
        return import_module("acclimate.objectives")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"acclimate.{home}"), name)
    raise AttributeError(f"module 'acclimate' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "objectives"]
