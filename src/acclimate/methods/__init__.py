"""The methods of `adapt`. Each is a file, and a line here."""

from acclimate.methods import (
    adabn,
    adversarial,
    associative,
    auto,
    consistency,
    coral,
    denoise,
    infer,
    match,
    rehearse,
    self_ensembling,
    shot,
    supervised,
    tent,
    vada,
)
from acclimate.methods.base import Method
from acclimate.support.errors import InputError, listing

METHODS = {
    "supervised": supervised.SUPERVISED,
    "auto": auto.AUTO,
    "adabn": adabn.ADABN,
    "infer": infer.INFER,
    "tent": tent.TENT,
    "infomax": shot.INFOMAX,
    "shot": shot.SHOT,
    "consistency": consistency.CONSISTENCY,
    "match": match.MATCH,
    "rehearse": rehearse.REHEARSE,
    "denoise": denoise.DENOISE,
    "dann": adversarial.DANN,
    "dann-logits": adversarial.DANN_LOGITS,
    "rman": adversarial.RMAN,
    "coral": coral.CORAL,
    "associative": associative.ASSOCIATIVE,
    "self-ensembling": self_ensembling.SELF_ENSEMBLING,
    "vada": vada.VADA,
    "dirt-t": vada.DIRT_T,
}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise InputError(f"Unknown method '{name}'. The methods are: {listing(METHODS, most=20)}.")
    return METHODS[name]
