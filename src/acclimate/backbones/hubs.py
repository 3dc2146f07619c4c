"""Networks from timm, torchvision and Hugging Face, each with the input and the classes that it was trained on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from acclimate.backbones import queries, zero_shot
from acclimate.backbones.detectors import building
from acclimate.backbones.detectors.hugging_face import HuggingFace, processor_of
from acclimate.backbones.detectors.vision import Torchvision
from acclimate.backbones.transforms import infer_preprocessing
from acclimate.backbones.unet import UNet
from acclimate.data.labels import distinct
from acclimate.support.errors import InputError, listing, require, with_place
from acclimate.support.readings import ambiguous, settle

Role = Literal["classifier", "segmenter", "detector"]
CLASSIFIER: Role = "classifier"
SEGMENTER: Role = "segmenter"
DETECTOR: Role = "detector"
DETECTION = "detection"
AUTO_CLASSES = {
    CLASSIFIER: "AutoModelForImageClassification",
    SEGMENTER: "AutoModelForSemanticSegmentation",
    DETECTOR: "AutoModelForObjectDetection",
}
PROBLEM_TYPES = {
    "single_label_classification": "classification",
    "multi_label_classification": "multi-label",
    "regression": "regression",
}
# torchvision builds these with transform_input=True for its own weights, and with False otherwise.
TRANSFORM_INPUT = ("googlenet", "inception_v3")
UNUSED = ("auxiliary", "mask_token", "num_batches_tracked")  # in the names of tensors that no answer depends on

# Arguments of timm's that say where weights come from or go to, and not what the architecture is.
TIMM_LOADING = ("pretrained", "checkpoint_path", "cache_dir", "device", "dtype", "scriptable", "exportable", "no_jit")


class HubNetwork(NamedTuple):
    net: nn.Module
    preprocessing: Callable[[], dict[str, Any]]  # lazy, since finding it takes trial runs
    classes: Sequence[str]
    config: dict[str, Any] | None = None  # what rebuilds the network without a download
    headless: bool = False  # whether its head is untrained, as the publisher gives features only
    generic: bool = False  # whether its head is the hub's own, which training replaces


def fetch(name: str, pretrained: bool, role: Role = CLASSIFIER) -> HubNetwork:
    """Load the network "hub:model". timm has no segmenters, so for that role its networks get a new decoder."""
    hub, _, model = name.partition(":")
    with _explained(name):
        found = HUBS[hub](model, pretrained, role)
    generic = pretrained and role != DETECTOR  # a detector keeps its head, and is matched to the data by class names
    steps = _explained(name)(found.preprocessing)
    return found._replace(preprocessing=steps, headless=found.headless and generic, generic=generic)


def fetch_detector_for(name: str, state: Mapping[str, Tensor]) -> HubNetwork:
    """Build an untrained torchvision detector whose architecture fits the state dict."""
    model = name.partition(":")[2].lower()
    with _explained(name):
        net = building.build_for(model, state)
    return HubNetwork(net, Torchvision(net).preprocessing, _torchvision_classes(model), building.config_of(model, net))


def reads_text(name: str) -> bool:
    """Whether it is a CLIP or SigLIP, which `fetch_zero_shot` opens."""
    config = _published_config(name)
    return config is not None and zero_shot.has_text_tower(config)


def fetch_zero_shot(name: str, prompts: zero_shot.Prompts | None) -> HubNetwork:
    """Load a CLIP or SigLIP image tower with a head made from `prompts`. Without them, the head is untrained."""
    repository = name.partition(":")[2]
    library = _transformers()
    with _explained(name):
        towers, _ = _pretrained(library.AutoModel, repository, needs_head=True)
        if prompts is None:
            net = zero_shot.ZeroShot(towers, 2)
        else:
            tokenizer = library.AutoTokenizer.from_pretrained(repository, trust_remote_code=False)
            net = zero_shot.with_text_head(towers, tokenizer, prompts)
    steps = _explained(name)(partial(_processor_steps, repository, towers.config.vision_config, CLASSIFIER))
    config = zero_shot.saved_config(towers.config.to_dict())
    return HubNetwork(net, steps, (), config, headless=prompts is None, generic=prompts is None)


def declared_task(name: str) -> str | None:
    """The task that the publisher gives a network."""
    hub, _, model = name.partition(":")
    if hub == "torchvision":
        models = require("torchvision.models", "torchvision")
        if building.is_detector(model.lower()):
            return DETECTION
        return "segmentation" if model.lower() in models.list_models(models.segmentation) else None
    if (config := _published_config(name)) is None:
        return None
    kinds = config.architectures or ()
    if any(kind.endswith("ForSemanticSegmentation") for kind in kinds) or queries.has_queries(config):
        return "segmentation"
    if any(kind.endswith("ForObjectDetection") for kind in kinds):
        return DETECTION
    return PROBLEM_TYPES.get(config.problem_type)


def _published_config(name: str) -> Any:
    """Return the network's `transformers` config, or None if it comes from another library."""
    hub, _, model = name.partition(":")
    if hub != "hf" or model.startswith("timm/"):
        return None
    with _explained(name):
        return _transformers().AutoConfig.from_pretrained(model, trust_remote_code=False)


def check_role(name: str, role: Role) -> None:
    detects = declared_task(name) == DETECTION
    if detects and role != DETECTOR:
        raise InputError(f"{name} is a detector, so its task is detection.")
    if role == DETECTOR and not detects:
        raise InputError(f"{name} is not a detector. Use one such as hf:facebook/detr-resnet-50, or train a centernet.")


def check_takes_weights(name: str) -> None:
    """Refuse GoogLeNet and Inception without `transform_input`, which the user's weights do not record."""
    if name.lower() in (f"torchvision:{model}" for model in TRANSFORM_INPUT):
        raise ambiguous(
            f"Your {name}",
            "fine-tuned from torchvision's weights, which sets transform_input",
            "trained from scratch without it",
            f"Name it {name},transform_input=true or {name},transform_input=false.",
        )


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn a library's errors into an `InputError` that names the network. It also decorates functions."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each library raises its own kinds, and those of its HTTP client
        hint = " Check the name and the connection." if isinstance(error, OSError) else ""
        raise InputError(f"Cannot get {name}: {with_place(error)}.{hint}") from error


def _timm(name: str, pretrained: bool, role: Role) -> HubNetwork:
    timm = require("timm", "timm")
    name = name.removeprefix("timm/")
    config = None
    if "/" in name:  # a repository, of which timm's own registry knows nothing
        config = _timm_config(name)
        name = f"hf-hub:{name}"
    net = timm.create_model(name, pretrained=pretrained, features_only=role == SEGMENTER or None)
    data = timm.data.resolve_model_data_config(net)
    if role == SEGMENTER:
        steps = {"size": 256, "channels": data["input_size"][0], "mean": data["mean"], "std": data["std"]}
        return HubNetwork(_under_a_decoder(net), lambda: steps, (), config, headless=True)
    subset = timm.data.infer_imagenet_subset(net)
    classes = net.pretrained_cfg.get("label_names") or []
    if subset and not classes:
        classes = timm.data.ImageNetInfo(subset).label_descriptions()
    headless = not net.num_classes
    if headless:
        net.reset_classifier(2)
    transform = timm.data.create_transform(**data)
    mode = "L" if data["input_size"][0] == 1 else "RGB"
    preprocessing = partial(infer_preprocessing, lambda image: transform(image.convert(mode)), name)
    return HubNetwork(net, preprocessing, distinct(classes), config, headless)


def _timm_config(repository: str) -> dict[str, Any]:
    """The parts of a repository's config.json that shape the network."""
    described, architecture, arguments = require("timm", "timm").models.load_model_config_from_hf(repository)
    shapes = {key: described[key] for key in ("num_classes", "input_size", "fixed_input_size") if key in described}
    return {"timm": {"architecture": architecture, "model_args": arguments, "pretrained_cfg": shapes}}


@_explained("the saved timm network")
def _timm_from_config(config: Mapping[str, Any], role: Role) -> nn.Module:
    """Build a timm network through its entry point, since `create_model` would read any named repository or file."""
    build = require("timm", "timm").models.model_entrypoint(config["architecture"])
    arguments = {key: value for key, value in config["model_args"].items() if not key.startswith(TIMM_LOADING)}
    if role == SEGMENTER:
        arguments["features_only"] = True
    net = build(pretrained=False, pretrained_cfg=dict(config["pretrained_cfg"]), **arguments)
    if role == SEGMENTER:
        return _under_a_decoder(net)
    if not net.num_classes:
        net.reset_classifier(2)
    return net


class _CoarseMaps(nn.Module):
    """An encoder without its first feature maps, whose high resolution costs more time than it is worth."""

    def __init__(self, encoder: nn.Module, first: int) -> None:
        super().__init__()
        self.net = encoder
        self._first = first

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.net(images)[self._first :]


def _under_a_decoder(encoder: Any) -> nn.Module:
    first = sum(reduction < 4 for reduction in encoder.feature_info.reduction())
    return UNet(2, _CoarseMaps(encoder, first), encoder.feature_info.channels()[first:])


def _torchvision_classes(name: str) -> list[str]:
    return distinct(require("torchvision.models", "torchvision").get_model_weights(name).DEFAULT.meta["categories"])


def _torchvision(name: str, pretrained: bool, role: Role) -> HubNetwork:
    models = require("torchvision.models", "torchvision")
    name, _, option = name.lower().partition(",")
    if option and (name not in TRANSFORM_INPUT or option not in ("transform_input=true", "transform_input=false")):
        raise InputError(f"Unknown option '{option}'. {listing(TRANSFORM_INPUT)} take transform_input=true or false.")
    weights = models.get_model_weights(name).DEFAULT
    steps = weights.transforms()
    classes = _torchvision_classes(name)
    if building.is_detector(name):
        net = models.get_model(name, weights=weights) if pretrained else building.build(name)
        return HubNetwork(net, Torchvision(net).preprocessing, classes, building.config_of(name, net))
    if name in models.list_models(models.segmentation):
        net = models.get_model(name, weights=weights if pretrained else None, weights_backbone=None)
        if getattr(net, "aux_classifier", None) is not None:
            net.aux_classifier = None
        fields = {
            "size": steps.resize_size[0],
            "mean": steps.mean,
            "std": steps.std,
            "tile": False,
            "keep_aspect": True,
        }
        return HubNetwork(net, lambda: fields, classes)
    options = {}
    if name in TRANSFORM_INPUT:
        options = {"transform_input": not option.endswith("false")}
        settle("transform_input", options["transform_input"], "given" if option else "declared", "the net's name")
        if not pretrained:
            options |= {"init_weights": False, "aux_logits": name == "inception_v3"}
    net = models.get_model(name, weights=weights if pretrained else None, **options)
    return HubNetwork(net, partial(infer_preprocessing, steps, name), classes)


def _hugging_face(name: str, pretrained: bool, role: Role) -> HubNetwork:
    if name.startswith("timm/"):
        return _timm(name, pretrained, role)
    config = _published_config(f"hf:{name}")
    headless = False
    if pretrained:
        net, headless = _pretrained(_auto_class(role, config), name, needs_head=role == DETECTOR)
        net = queries.as_segmenter(net)
    else:
        net = from_config(config.to_dict(), None, role)
    classes = distinct([config.id2label[row] for row in range(config.num_labels)])
    rebuild = {k: v for k, v in config.to_dict().items() if k not in ("id2label", "label2id")}
    if role == DETECTOR:
        return HubNetwork(net, HuggingFace(net).preprocessing, HuggingFace(net).classes, rebuild)
    return HubNetwork(net, partial(_processor_steps, name, config, role), classes, rebuild, headless)


def _pretrained(kind: Any, name: str, needs_head: bool) -> tuple[Any, bool]:
    """Load a pretrained network, and say whether the repository lacks its head. Other missing weights are refused."""
    net, loading = kind.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    missing = [key for key in sorted(loading["missing_keys"]) if not any(word in key for word in UNUSED)]
    in_body = [key for key in missing if key.startswith(f"{net.base_model_prefix}.") and "pooler" not in key]
    if refused := missing if needs_head else in_body:
        raise InputError(f"{name} lacks the weights {listing(refused, most=3)}, which would stay random.")
    return net.float(), bool(missing)


def _processor_steps(name: str, config: Any, role: Role) -> dict[str, Any]:
    processor = processor_of(name)
    if role == SEGMENTER and getattr(processor, "do_reduce_labels", False):
        settle("reduce labels", True, "declared", "do_reduce_labels in the processor's config")
    mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"
    process = partial(processor, return_tensors="pt")
    found = infer_preprocessing(lambda image: process(image.convert(mode))["pixel_values"][0], name)
    return found | ({"tile": False} if role == SEGMENTER else {})


def from_config(config: Mapping[str, Any], classes: int | None = None, role: Role = CLASSIFIER) -> nn.Module:
    """Build an untrained network without a download. Keys that can name code are dropped, as configs are untrusted."""
    if "timm" in config:
        return _timm_from_config(config["timm"], role)
    if building.KEY in config:
        with _explained("the saved torchvision network"):
            return building.build(**config[building.KEY])

    def safe(values: Mapping[str, Any]) -> dict[str, Any]:
        risky = ("implementation", "auto_map", "quantization", "remote", "kernel_config", "use_kernels")
        kept = {k: v for k, v in values.items() if not any(word in str(k) for word in risky)}
        if any(mark in str(kept.get("backbone")) for mark in ":/"):  # a repository, which would be fetched
            del kept["backbone"]
        return {k: safe(v) if isinstance(v, dict) else v for k, v in kept.items()}

    library = _transformers()
    built = library.AutoConfig.for_model(**safe(config.get(zero_shot.KEY, config)))
    if zero_shot.KEY in config:
        return zero_shot.ZeroShot(library.AutoModel.from_config(built, trust_remote_code=False).float(), classes or 2)
    built.num_labels = classes or built.num_labels
    return queries.as_segmenter(_auto_class(role, built).from_config(built, trust_remote_code=False).float())


def under_module_names(net: nn.Module, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Return `state` with the module's tensor names, which may differ from those in a Hugging Face checkpoint."""
    mine = net.state_dict().keys()
    if not hasattr(net, "save_pretrained") or state.keys() == mine or len(state) < len(mine) / 2:
        return state
    config = type(net.config).from_dict(net.config.to_dict())  # type: ignore[union-attr, operator]
    heads = [tensor for name, tensor in state.items() if "classifier" in name and tensor.ndim in (2, 4)]
    config.num_labels = len(heads[-1]) if heads else config.num_labels
    kind: Any = type(net)
    loaded, report = kind.from_pretrained(None, config=config, state_dict=dict(state), output_loading_info=True)
    return state if report["missing_keys"] or report["unexpected_keys"] else loaded.state_dict()


def _auto_class(role: Role, config: Any) -> Any:
    universal = role == SEGMENTER and queries.has_queries(config)
    return getattr(_transformers(), "AutoModelForUniversalSegmentation" if universal else AUTO_CLASSES[role])


def _transformers() -> Any:
    library = require("transformers", "hf")
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library


HUBS: dict[str, Callable[[str, bool, Role], HubNetwork]] = {
    "timm": _timm,
    "torchvision": _torchvision,
    "hf": _hugging_face,
}


def is_named(name: str) -> bool:
    return ":" in name and name.partition(":")[0] in HUBS
