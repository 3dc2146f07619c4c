"""The seams between rooms: tasks, backbones, the budget and reports."""

import ast
import re
from pathlib import Path

import grimp
import pytest
import torch
from helpers import small_model, toy_data
from torch import nn
from torch.utils.checkpoint import checkpoint

import acclimate
from acclimate import Adaptable, Transfer
from acclimate.backbones import builtin, probing
from acclimate.model.budget import CHEAP, COSTLY, Budget
from acclimate.summaries.profile import Profile
from acclimate.tasks import TASKS

SOURCE = Path(acclimate.__file__).parent
# Methods say what they need, and only these two hold that against what a task offers.
MATCHMAKERS = {"methods/base.py", "methods/online.py"}

# These would do as a stand-in for the task, so each is read only where the fact itself matters.
FACTS = {
    "detector": ("backbones/",),
    "windowed": ("api/scoring.py", "evaluation/details.py", "evaluation/observation.py", "shift/profiling.py"),
    "maps": ("backbones/", "api/training.py", "methods/teacher/opening.py", "shift/profiling.py"),
}


def questions(code, file=""):
    """The places that ask which task this is: by its name, its class, a flag, what it offers, or a stand-in."""
    classes = {task.__name__ for task in TASKS.values()}
    for node in ast.walk(ast.parse(code)):
        text = ast.unparse(node) if isinstance(node, ast.Compare | ast.Call | ast.Attribute) else ""
        by_name = isinstance(node, ast.Compare) and any(
            isinstance(part, ast.Constant) and part.value in TASKS for part in ast.walk(node)
        )
        by_class = isinstance(node, ast.Name | ast.alias) and ast.unparse(node) in classes
        by_package = isinstance(node, ast.ImportFrom) and ".tasks.segmentation" in (node.module or "")
        by_flag = isinstance(node, ast.Attribute) and re.search(r"task\.(\w+)$", text) and node.attr in flags()
        by_fact = isinstance(node, ast.Attribute) and not file.startswith(FACTS.get(node.attr, ""))
        if by_name or by_class or by_package or by_flag or by_fact:
            yield ast.unparse(node)


def flags():
    members = {name: getattr(task(), name, None) for task in TASKS.values() for name in dir(task)}
    return {name for name, value in members.items() if isinstance(value, bool)} | {"offers"}


def test_nothing_outside_tasks_asks_which_task_it_has():
    asked = {}
    for path in SOURCE.rglob("*.py"):
        name = path.relative_to(SOURCE).as_posix()
        if not name.startswith("tasks/"):
            found = list(questions(path.read_text("utf-8"), name))
            asked[name] = [text for text in found if not (name in MATCHMAKERS and text.endswith(".offers"))]
    assert {name: found for name, found in asked.items() if found} == {}


@pytest.mark.parametrize(
    "code",
    [
        'model.task.name == "segmentation"',
        'r["task"] in ("regression", "custom")',
        "isinstance(task, Binary)",
        "model.backbone.detector is None",
        "images.windowed",
        '"classes" in model.task.offers',
        "from acclimate.tasks.segmentation.windows import VOID",
    ],
)
def test_each_way_of_asking_is_noticed(code):
    assert list(questions(code))


def test_no_test_imports_another():
    tests = Path(__file__).parent.rglob("*.py")
    assert [path.name for path in tests if re.search(r"^\s*(from|import) test_", path.read_text("utf-8"), re.M)] == []


def test_no_modules_import_each_other():
    """Not even for their types."""
    graph = grimp.build_graph("acclimate", cache_dir=None)
    circles = {
        (module, other)
        for module in graph.modules
        for other in graph.find_modules_directly_imported_by(module)
        if module in graph.find_upstream_modules(other)
    }
    assert circles == set()


class Transformer(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        torch.manual_seed(0)
        self.batch_first = batch_first
        self.patches = nn.Conv2d(3, 8, 2, 2)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=batch_first)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).mT
        if self.batch_first:
            return self.head(self.block(tokens).mean(1))
        return self.head(self.block(tokens.transpose(0, 1)).mean(0))


@pytest.mark.parametrize("features", [None, "block"])
def test_a_sequence_first_transformer_has_the_profile_of_its_batch_first_twin(features):
    profiles = []
    for batch_first in (True, False):
        model = Adaptable(Transformer(batch_first), example=torch.zeros(1, 3, 8, 8), features=features)
        acclimate.profile(model, toy_data(), precision="fp32")
        profiles.append(Profile.restored(model.domain("source").profile))
    first, second = profiles
    assert sorted(second.layers) == ["block.norm1", "block.norm2"]
    torch.testing.assert_close(second.layers, first.layers, atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(second.centre, first.centre, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("timm:test_resnet", ("fc",)),
        ("timm:deit_tiny_distilled_patch16_224", ("head", "head_dist")),
        ("torchvision:squeezenet1_1", ("classifier.1",)),
    ],
)
def test_a_hub_states_its_parts(name, heads, monkeypatch, tmp_path):
    pytest.importorskip(name.partition(":")[0])
    from acclimate.backbones import hubs

    torch.save(hubs.fetch(name, pretrained=False).net.state_dict(), tmp_path / "weights.pt")
    for finder in ("_outputs", "_head", "activation_of", "_batch_axes"):
        monkeypatch.delattr(probing, finder)
    model = acclimate.load(name, weights=tmp_path / "weights.pt", preprocessing=acclimate.Preprocessing(size=224))
    assert model.backbone.heads == heads


def test_the_cost_by_hand():
    """Each output costs its multiplications and additions, and a fixed amount for being written."""
    first, second = 4 * 6 * 6 * (2 * 27 + 450), 6 * 4 * 4 * (2 * 36 + 450)
    assert small_model().backbone.cost == first + second + 3 * (2 * 6 + 450)


def test_the_budget_follows_the_network_and_not_the_size_of_its_images():
    def images(net, side):
        return Adaptable(net, example=torch.zeros(1, 3, side, side)).budget.images(512, 128)

    tiny = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    assert images(tiny, 224) == images(builtin.build("digit-32", 10), 32) == 512
    assert images(builtin.build("digit", 10), 32) == 128
    assert Budget((CHEAP * COSTLY) ** 0.5).images(512, 128) == 256


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.layers = small_model().net

    def forward(self, x):
        if self.reentrant is None:
            return self.layers(x)
        return self.layers[-1](checkpoint(self.layers[:-1], x, use_reentrant=self.reentrant))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_does_not_change_a_transfer_adapter(reentrant):
    def outputs(net):
        model = Adaptable(net, example=torch.zeros(1, 3, 8, 8))
        kind = Transfer(rank=2, stream=1.0)
        acclimate.adapt(model, toy_data(), kind=kind, steps=6, statistics="stored", precision="fp32")
        return model.predict(toy_data()[0], "target")

    torch.testing.assert_close(outputs(Checkpointed(reentrant)), outputs(Checkpointed(None)))
