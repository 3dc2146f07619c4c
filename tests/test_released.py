"""Programs written against a release keep working. Each folder in fixtures records one release's interface."""

import json
import shutil

import numpy as np
import pytest
import surface
from helpers import FIXTURES

import acclimate

RELEASED = json.loads((FIXTURES / "v1" / "interface.json").read_text(encoding="utf-8"))
POSITIONAL = "POSITIONAL_OR_KEYWORD"


@pytest.mark.parametrize("name", RELEASED["python"])
def test_released_calls_still_bind_the_same_way(name):
    old, new = RELEASED["python"][name], surface.python()[name]
    old_order, new_order = ([p[0] for p in parameters if p[1] == POSITIONAL] for parameters in (old, new))
    assert new_order[: len(old_order)] == old_order
    # A default warp is None now, and stands for the model's own. That is the same one, unless its inputs are set.
    old = [[key, kind, "None" if default in ("perturb", "augment") else default] for key, kind, default in old]
    assert [p for p in old if p not in new] == []
    assert [p for p in new if p not in old and p[2] == "required"] == []


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_released_flags_keep_their_meaning(name):
    old, new = RELEASED["commands"][name], surface.commands()[name]
    assert new["arguments"] == old["arguments"]
    assert {flag: new["flags"].get(flag) for flag in old["flags"]} == old["flags"]
    assert [flag for flag, about in new["flags"].items() if about["required"] and flag not in old["flags"]] == []


def test_released_attributes_and_choices(model, printed):
    assert all(hasattr(model, name) for name in ("net", "classes", "preprocessing", "device", "domains"))
    assert acclimate.Online(model).resets == 0
    with pytest.raises(acclimate.InputError) as refusal:
        acclimate.adapt(model, printed, method="?")
    assert [name for name in RELEASED["methods"] if name not in str(refusal.value)] == []


@pytest.mark.usefixtures("no_figures")
def test_released_json_keys(cli, model, handwriting):
    model.save("base")
    images, labels = (part[:100] for part in handwriting.train)
    np.savez("all.npz", images=images, labels=labels)
    np.savez("some.npz", images=images, labels=np.where(np.arange(100) < 40, labels, -1))
    np.savez("many.npz", images=handwriting.train[0][:200], labels=handwriting.train[1][:200])
    shutil.copytree(FIXTURES / "v1" / "study", "study")
    for line, keys in RELEASED["json"].items():
        assert set(keys) - surface.key_paths(cli(f"{line} --json").json) == set(), line
