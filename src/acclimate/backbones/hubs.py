"""Networks from timm, torchvision and Hugging Face, each with the input and the classes that it was trained on."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from acclimate.backbones.transforms import imitate
from acclimate.backbones.unet import UNet
from acclimate.data.labels import distinct
from acclimate.support.errors import InputError, require, with_place

T = TypeVar("T")


class Described(NamedTuple):
    net: nn.Module
    preprocessing: Callable[[], dict[str, Any]]  # asked for only if the user gives none
    classes: Sequence[str]
    config: dict[str, Any] | None = None  # what rebuilds the network without a download
    headless: bool = False  # whether its head is untrained, as the publisher gives features only


def fetch(name: str, pretrained: bool, spatial: bool = False) -> Described:
    """With `spatial`, a segmenter. timm has none, so its networks get a new decoder."""
    hub, _, model = name.partition(":")
    found = _explained(name, partial(HUBS[hub], model, pretrained, spatial))
    return found._replace(preprocessing=partial(_explained, name, found.preprocessing))


def _explained(name: str, get: Callable[[], T]) -> T:
    try:
        return get()
    except InputError:
        raise
    except Exception as error:  # each library raises its own kinds, and those of its HTTP client
        hint = " Check the name and the connection." * isinstance(error, OSError)
        raise InputError(f"Cannot get {name}: {with_place(error)}.{hint}") from error


def _timm(name: str, pretrained: bool, spatial: bool) -> Described:
    timm = require("timm", "timm")
    name = name.removeprefix("timm/")
    net = timm.create_model(
        f"hf-hub:{name}" if "/" in name else name, pretrained=pretrained, features_only=spatial or None
    )
    if spatial:
        return _under_a_decoder(net, timm.data.resolve_model_data_config(net))
    data, subset = timm.data.resolve_model_data_config(net), timm.data.infer_imagenet_subset(net)
    classes = net.pretrained_cfg.get("label_names") or []
    if subset and not classes:
        classes = timm.data.ImageNetInfo(subset).label_descriptions()
    headless = not net.num_classes
    if headless:
        net.reset_classifier(2)
    transform, mode = timm.data.create_transform(**data), "L" if data["input_size"][0] == 1 else "RGB"
    steps = partial(imitate, lambda image: transform(image.convert(mode)), name)
    return Described(net, steps, distinct(classes), headless=headless)


class _From(nn.Module):
    """An encoder without its first maps, which are too fine to be worth their time."""

    def __init__(self, encoder: nn.Module, first: int) -> None:
        super().__init__()
        self.net, self._first = encoder, first

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.net(images)[self._first :]


def _under_a_decoder(encoder: Any, data: Mapping[str, Any]) -> Described:
    first = sum(reduction < 4 for reduction in encoder.feature_info.reduction())
    net = UNet(2, _From(encoder, first), encoder.feature_info.channels()[first:])
    steps = {"size": 256, "channels": data["input_size"][0], "mean": data["mean"], "std": data["std"]}
    return Described(net, lambda: steps, (), headless=True)


def _torchvision(name: str, pretrained: bool, spatial: bool) -> Described:
    models = require("torchvision.models", "torchvision")
    weights = models.get_model_weights(name).DEFAULT
    # Without weights, these two would otherwise be built differently.
    options = {"transform_input": True, "init_weights": False, "aux_logits": name == "inception_v3"}
    options = options if name in ("googlenet", "inception_v3") and not pretrained else {}
    if name in models.list_models(models.segmentation):
        net, steps = (
            models.get_model(name, weights=weights if pretrained else None, weights_backbone=None),
            weights.transforms(),
        )
        if getattr(net, "aux_classifier", None) is not None:
            net.aux_classifier = None
        fields = {"size": steps.resize_size[0], "mean": steps.mean, "std": steps.std, "tile": False}
        return Described(net, lambda: fields, distinct(weights.meta["categories"]))
    net, steps = models.get_model(name, weights=weights if pretrained else None, **options), weights.transforms()
    return Described(net, partial(imitate, steps, name), distinct(weights.meta["categories"]))


def _hugging_face(name: str, pretrained: bool, spatial: bool) -> Described:
    if name.startswith("timm/"):
        return _timm(name, pretrained, spatial)
    library = _transformers()
    config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    missing = []
    if pretrained:
        kind = _auto_class(spatial)
        net, loading = kind.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
        missing = loading["missing_keys"]
    else:
        net = from_config(config.to_dict(), None, spatial)

    def steps() -> dict[str, Any]:
        processor = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"
        found = imitate(lambda image: processor(image.convert(mode), return_tensors="pt")["pixel_values"][0], name)
        return found | ({"tile": False} if spatial else {})

    classes = distinct([config.id2label[row] for row in range(config.num_labels)])
    rebuild = {k: v for k, v in config.to_dict().items() if k not in ("id2label", "label2id")}
    return Described(net.float(), steps, classes, rebuild, headless=any("classifier" in key for key in missing))


def from_config(config: Mapping[str, Any], classes: int | None = None, spatial: bool = False) -> nn.Module:
    """An untrained Hugging Face network. Keys that can name code to import are dropped, as a file may supply them."""

    def safe(values: Mapping[str, Any]) -> dict[str, Any]:
        risky = ("implementation", "auto_map", "quantization", "remote", "kernel_config", "use_kernels")
        kept = {k: v for k, v in values.items() if not any(word in str(k) for word in risky)}
        return {k: safe(v) if isinstance(v, dict) else v for k, v in kept.items()}

    library = _transformers()
    built = library.AutoConfig.for_model(**safe(config))
    built.num_labels = classes or built.num_labels
    return _auto_class(spatial).from_config(built, trust_remote_code=False).float()


def under_module_names(net: nn.Module, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Hugging Face's checkpoints may name tensors differently from its modules."""
    if state.keys() == net.state_dict().keys():
        return state
    config = type(net.config).from_dict(net.config.to_dict())  # type: ignore[union-attr, operator]
    heads = [tensor for name, tensor in state.items() if "classifier" in name and tensor.ndim in (2, 4)]
    config.num_labels = len(heads[-1]) if heads else config.num_labels
    kind: Any = type(net)
    loaded, report = kind.from_pretrained(None, config=config, state_dict=dict(state), output_loading_info=True)
    return state if report["missing_keys"] or report["unexpected_keys"] else loaded.state_dict()


def _auto_class(spatial: bool) -> Any:
    return getattr(
        _transformers(), "AutoModelForSemanticSegmentation" if spatial else "AutoModelForImageClassification"
    )


def _transformers() -> Any:
    library = require("transformers", "hf")
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library


HUBS: dict[str, Callable[[str, bool, bool], Described]] = {
    "timm": _timm,
    "torchvision": _torchvision,
    "hf": _hugging_face,
}


def is_named(name: str) -> bool:
    return ":" in name and name.partition(":")[0] in HUBS
