"""What the manual shows exists as it is written there, and its examples run."""

import dataclasses
import importlib
import inspect
import re
import shlex
import shutil
import sys
import typing
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import typer
import yaml
from helpers import FIXTURES, small_model, small_net, toy_data, write_images
from helpers.detection import save_coco, save_photos, scenes
from PIL import Image
from sklearn.datasets import load_digits

import acclimate
from acclimate.cli import app, display
from acclimate.datasets.rendered import render
from acclimate.methods import METHODS
from acclimate.tasks import TASKS

ROOT = Path(__file__).parents[1]
FOR_DEVELOPERS = {"architecture.md"}
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if path.name not in FOR_DEVELOPERS
}
PROGRAM = typer.main.get_command(app)
FLAG = r"(?<![\w-])--[a-z][\w-]*"
# Words in code font that are a field's value or a method's name, and not a field.
VALUES = {"None", "auto", "confirmed", "infer", "predicted", "random", "regression", "supervised"}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def spans(text):
    """What stands in code font, outside blocks."""
    return re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))


def names_in(text):
    return {span for span in spans(text) if span.isidentifier()}


def table(page, header):
    """The cells of each row under the header that begins so."""
    text = PAGES[page]
    lines = text[text.index(f"| {header}") :].partition("\n\n")[0].splitlines()
    assert len(lines) > 2
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines[2:]]


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}


def shell_commands():
    for page, text in PAGES.items():
        for line in "".join(blocks(text, "sh")).replace("\\\n", " ").splitlines():
            for command in line.split("&&"):
                if found := re.search(r"(?:^\s*|/bin/| -m )acclimate (.*)", command):
                    yield pytest.param(shlex.split(found[1], comments=True), id=f"{page}: {found[1][:40]}")


@pytest.mark.parametrize("words", list(shell_commands()))
def test_shell_commands_parse(words):
    name, *arguments = words
    PROGRAM.commands[name].make_context(name, arguments)


def test_the_synopsis_has_every_command_with_its_own_flags():
    synopsis = blocks(PAGES["command-line.md"], "text")[0]
    shown = {entry.split()[0]: set(re.findall(FLAG, entry)) for entry in synopsis.split("acclimate ")[1:]}
    assert shown.keys() == PROGRAM.commands.keys()
    shared = set(re.findall(FLAG, " ".join(row[0] for row in table("command-line.md", "Flag"))))
    for name, command in PROGRAM.commands.items():
        assert shown[name] <= flags_of(command), name
        options = [parameter.opts for parameter in command.params if parameter.param_type_name == "option"]
        assert [spellings for spellings in options if (shown[name] | shared).isdisjoint(spellings)] == [], name


@pytest.mark.parametrize("page", PAGES)
def test_flags_in_sentences_and_tables_exist(page):
    anywhere = flags_of(PROGRAM).union(*map(flags_of, PROGRAM.commands.values()))
    for span in spans(PAGES[page]):
        first = span.removeprefix("acclimate ").split()[0]
        if first in PROGRAM.commands:
            assert set(re.findall(FLAG, span)) <= flags_of(PROGRAM.commands[first]), span
        elif first.startswith("--"):
            assert set(re.findall(FLAG, span)) <= anywhere, span


def written_signature(call):
    """Of text such as "load(path, net=None)". A default that is cut short with … is left open."""
    arguments = re.sub(r"[\d.]+…", "...", call[call.index("(") :])
    scope = {}
    exec(f"def written{arguments}: pass", scope)
    return inspect.signature(scope["written"])


def assert_as_written(function, call, keywords_only=False):
    """The function may take more than is written, so long as none of that is required or shifts a position."""
    real = dict(inspect.signature(function).parameters)
    real.pop("self", None)
    written = written_signature(call).parameters
    for position, (name, parameter) in enumerate(written.items()):
        assert name in real, f"{call}: {name}"
        if parameter.default is not ...:
            assert real[name].default == parameter.default, f"{call}: {name}"
        if not keywords_only and parameter.kind != parameter.KEYWORD_ONLY:
            assert real[name].kind == parameter.kind, f"{call}: {name}"
        if not keywords_only and parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            assert list(real)[position] == name, f"{call}: {name}"
    inspect.Signature([real[name] for name in real if name not in written]).bind()


def calls_in(text):
    return {match[1]: span for span in spans(text) if (match := re.fullmatch(r"(\w+)\(.*\)", span))}


def test_every_public_name_is_in_the_reference():
    words = set(re.findall(r"\w+", " ".join(spans(PAGES["python.md"]))))
    assert set(acclimate.__all__) - words == set()
    assert set(re.findall(r"^::: acclimate\.(\w+)", PAGES["api.md"], re.MULTILINE)) == set(acclimate.__all__)


def test_every_page_is_in_the_sites_navigation():
    navigation = yaml.safe_load((ROOT / "mkdocs.yml").read_text("utf-8"))["nav"]
    assert set(re.findall(r"[\w-]+\.md", str(navigation))) == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_outside_the_site_lead_somewhere(page):
    """`zensical build --strict` checks those within it."""
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text("utf-8")):
        target = ROOT / (path or page)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], path


def test_the_methods_of_each_task_are_as_written():
    """A row names the tasks that its methods suit, or after "All but" those that they do not."""
    listed = set()
    for methods, tasks in table("tasks.md", "Methods | Tasks"):
        named = names_in(tasks) & TASKS.keys()
        suited = TASKS.keys() - named if tasks.startswith("All") else named
        for method in spans(methods):
            assert {name for name, task in TASKS.items() if METHODS[method].suits(task())} == suited, method
            listed.add(method)
    assert listed == METHODS.keys()


def test_functions_and_classes_are_as_written():
    calls = calls_in(" ".join(row[0] for row in table("python.md", "Function")))
    calls |= {name: call for name, call in calls_in(PAGES["python.md"]).items() if name in ("Adaptable", "Data")}
    assert calls.keys() > {"Adaptable", "Data"}
    for name, call in calls.items():
        assert_as_written(getattr(acclimate, name), call)
    assert_as_written(acclimate.Preprocessing, calls_in(PAGES["python.md"])["Preprocessing"], keywords_only=True)


def assert_members(thing, rows):
    cells = " ".join(row[0] for row in rows)
    assert [name for name in names_in(cells) if not hasattr(thing, name)] == []
    for name, call in calls_in(cells).items():
        assert_as_written(getattr(thing, name), call)


def test_a_models_members_are_as_written():
    model = small_model()
    assert_members(model, table("python.md", "Member"))
    assert "source" in model
    assert isinstance(model["source"], type(model.net))
    assert acclimate.Online(model).resets == 0


def test_objectives_are_as_written():
    for objectives, options in table("python.md", "Objective"):
        keywords = [span if "=" in span else f"{span}=..." for span in spans(options)]
        for name, call in calls_in(objectives).items():
            whole = f"{call[:-1]}, *, {', '.join(keywords)})" if keywords else call
            assert_as_written(getattr(acclimate.objectives, name), whole)


def test_passes_are_as_written():
    seen = []

    class Watching(acclimate.objectives.Objective):
        def forward(self, passes):
            seen.append(passes)
            return {"loss": passes["site"].logits.mean() + passes["site"].features.mean()}

    model = small_model()
    model.add("site")
    acclimate.fit(model, {"site": toy_data()}, [Watching("site")], steps=1)
    assert_members(seen[0], table("python.md", "On `passes`"))


def fields_within(kind):
    """The members of a result class, and of the classes that its fields hold."""
    if not dataclasses.is_dataclass(kind):
        return set().union(*map(fields_within, typing.get_args(kind)))
    hints = typing.get_type_hints(kind)
    return set(hints).union(dir(kind), *map(fields_within, hints.values()))


def test_results_have_their_fields():
    for owners, description in table("python.md", "Class"):
        name, *members = re.findall(r"\w+", owners)
        kind = getattr(acclimate, name)
        assert (names_in(description) | set(members)) - VALUES - fields_within(kind) == set(), name
        for method, call in calls_in(description).items():
            assert_as_written(getattr(kind, method), call)


def keys_within(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys_within, value.values()))
    if isinstance(value, list):
        return set().union(*map(keys_within, value))
    return set()


JSON_COMMANDS = {
    "demo": "demo --steps 1",
    "check": "check base few.npz",
    "train": "train many.npz --net digit-4 --steps 1 --out trained",
    "profile": "profile base few.npz --out profiled",
    "adapt": "adapt base few.npz --method adabn --out new",
    "adapt --sites": "adapt base sites --sites --method adabn --out adapters",
    "label": "label base few.npz --adapter site --out chosen.csv",
    "compare": "compare base few.npz --adapter site",
    "eval": "eval base few.npz",
    "predict": "predict base few.npz --out out.csv",
    "export": "export base --adapter site --out out.safetensors",
    "serve": "serve base --port 0",
    "drift": "drift base few.npz --adapter site",
    "cache": "cache",
    "inspect": "inspect base site",
    "study": "study digits --profile quick --config study/own.toml --out study",
}


def keys_elsewhere(command):
    """The keys for which the table of JSON output refers to another place."""
    if command in ("adapt", "eval"):
        kind = acclimate.Adaptation if command == "adapt" else acclimate.Evaluation
        return {field.name for field in dataclasses.fields(kind)}
    if command == "compare":
        return set(re.findall(r"\w+", " ".join(row[0] for row in table("comparing.md", "Field of `--json`"))))
    if command == "drift":
        return names_in(re.search(r"`--json` gives\s(.*?)\.\s", PAGES["serving.md"], re.DOTALL)[1])
    return set()


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("row", table("command-line.md", "Command | Keys"), ids=lambda row: row[0].strip("`"))
def test_json_keys_are_printed(row, cli, model, handwriting, monkeypatch, tmp_path):
    command = row[0].strip("`")
    images, labels = handwriting.train
    np.savez("few.npz", images=images[:40], labels=labels[:40])
    np.savez("many.npz", images=images[:200], labels=labels[:200])
    write_images(tmp_path / "sites" / "north", [f"{number}.png" for number in range(16)])
    shutil.copytree(FIXTURES / "v1" / "study", "study")
    if "site" in JSON_COMMANDS[command].split():
        acclimate.adapt(model, "few.npz", "site", method="adabn")
        model.save_adapter("site", "site")
    model.save("base")
    if command == "demo":
        monkeypatch.setattr("acclimate.studies.demo.NET", "digit-4")
        monkeypatch.setattr("acclimate.studies.demo.render", lambda count, seed: render(40, seed))
    if command == "serve":
        show = display.show
        monkeypatch.setattr(display, "show", lambda *arguments: sys.exit(show(*arguments)))

    printed = keys_within(cli(f"{JSON_COMMANDS[command]} --json").json)
    if command == "inspect":
        small_model().save("other")
        printed |= keys_within(cli("inspect other site --json").json)
    documented = {name for name in names_in(row[1]) if name.islower()} | keys_elsewhere(command)
    excepted = set(re.findall(r"except `(\w+)`", row[1]))
    assert documented - printed == excepted


def python_examples():
    for page, text in PAGES.items():
        if page == "README.md":
            continue  # its example needs an adapter that really helps, so .ci/run runs it at full length
        if blocks(text, "console"):
            continue  # a guide runs as a whole
        for number, code in enumerate(blocks(text, "python"), 1):
            yield pytest.param(code, id=f"{page} {number}")


@pytest.fixture(scope="module")
def saved_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    images, labels = toy_data(24, shape=(3, 32, 32))
    model = acclimate.train((images, labels), "digit-4", steps=2)
    for name in ("model", "base"):
        model.save(folder / f"{name}.safetensors")
    for name in ("field", "day", "night"):
        acclimate.adapt(model, images, name, method="adabn")
        model.save_adapter(name, folder / f"{name}.safetensors")
    return folder


@pytest.fixture
def short_runs(monkeypatch):
    """The examples' gains are tested elsewhere. Here, two steps show that each call is right."""

    def shorten(name):
        function = getattr(acclimate, name)
        short = {"steps": 2, "batch_size": 4}
        monkeypatch.setattr(acclimate, name, lambda *arguments, **options: function(*arguments, **options | short))

    for name in ("train", "adapt", "fit"):
        shorten(name)


@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize("code", list(python_examples()))
def test_python_examples_run(code, saved_files, tmp_path, monkeypatch):
    """Each gets the files and variables that its page takes for granted."""
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos" / "field", [f"{name}/{n}.png" for name in ("cat", "dog") for n in range(4)])
    outputs = 2 if '"cat", "dog"' in code else 3
    images, _ = toy_data(24, shape=(3, 32, 32))
    shutil.copytree(saved_files, tmp_path, dirs_exist_ok=True)
    model = acclimate.load("base.safetensors")
    variables = {
        "acclimate": acclimate,
        "safetensors": safetensors,
        "torch": torch,
        "model": model,
        "net": model.net if "load_state_dict" in code else small_net(outputs),
        "batch": images[:3],
        "labels": torch.eye(3).repeat(8, 1),
        **dict.fromkeys(["images", "site_images", "clean", "foggy"], images),
    }
    exec(code, variables)


@pytest.fixture
def examples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("examples")


def first_lines(page):
    """Of each command's output, without the numbers, which differ between machines and with the stand-ins."""
    lines = re.findall(r"^\$ (?:.*\\\n)*.*\n(?!\$ )(.*)", "".join(blocks(page, "console")), re.MULTILINE)
    return [re.sub(r"[\da-f.,]*\d[\da-f.,]*", "N", line).split() for line in lines]


def assert_guide_runs(session, name):
    page = PAGES[f"{name}.md"]
    assert first_lines(session.page(page)) == first_lines(page) != []


def test_the_four_jobs_run_as_the_guides_show(examples, model):
    """Training takes two steps, and better files then stand in for its results, so that the gates must still open.

    .ci/run runs the README's example at full length, where the gate judges what `auto` really made.
    """
    pytest.importorskip("onnxruntime")
    pytest.importorskip("uvicorn")
    images, labels = render(200, "guides")
    np.savez("printed.npz", images=images, labels=labels)
    acclimate.profile(model, "printed.npz")
    Path("next-week.csv").write_text(
        "".join(f"{n}.png,{y}\n" for n, y in enumerate(load_digits().target) if n % 3 == 1)
    )
    next_week = acclimate.Data("next-week", labels="next-week.csv")

    class Session(examples.Session):
        def acclimate(self, words):
            if words[0] == "train":
                printed = super().acclimate(["train", "printed.npz", *words[2:], "--steps", "2"])
                model.save("base.safetensors")
            elif words[0] == "adapt":
                printed = super().acclimate([*words, "--steps", "2"])
                acclimate.adapt(model, next_week, "pen", steps=40, batch_size=32, replace=True)
                model.save_adapter("pen", "pen.safetensors")
            else:
                printed = super().acclimate(words)
            return printed

    with Session() as session:
        for name in examples.GUIDES[:5]:
            assert_guide_runs(session, name)


def small_office():
    """A folder with the hub's name is read in its place."""
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, patch_size=14)
    for part in (transformers.Dinov2Model(config), transformers.ViTImageProcessor()):
        part.save_pretrained("facebook/dinov2-small")
    for site in ("amazon", "webcam"):
        write_images(Path("office31", site), [f"{name}/{n}.png" for name in ("mug", "pen") for n in range(6)])


def small_camvid():
    for seed, part in enumerate(("day/train", "dusk/train", "dusk/test")):
        images, _ = scenes(8, 96, 96, seed)
        save_photos(Path("camvid", part, "images"), images)
        masks = Path("camvid", part, "masks")
        masks.mkdir()
        for row, image in enumerate(images):
            Image.fromarray((image[0] > 128).byte().numpy()).save(masks / f"{row:03}.png")


def small_cells():
    for seed, part in enumerate(("pbc/train", "bccd/train", "bccd/test")):
        images, targets = scenes(8, seed=seed)
        photos = save_photos(Path("cells", part), images)
        save_coco(photos / "boxes.json", images, targets)


@pytest.mark.parametrize(
    ("name", "make_data"), [("transformers", small_office), ("segmentation", small_camvid), ("detection", small_cells)]
)
def test_the_short_guides_run(examples, name, make_data):
    """On a few made-up images, for two steps."""
    make_data()

    class Session(examples.Session):
        def acclimate(self, words):
            return super().acclimate([*words, "--steps", "2"] if words[0] in ("train", "adapt") else words)

    with Session() as session:
        assert_guide_runs(session, name)
