"""Networks from timm, torchvision and Hugging Face, each with the input and the classes that it was trained on."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from acclimate.support.errors import InputError, require, with_place

PIL_BICUBIC = 3


class Described(NamedTuple):
    net: nn.Module
    preprocessing: dict[str, Any]
    classes: Sequence[str]
    config: dict[str, Any] | None = None  # what rebuilds the network without a download


def fetch(name: str, pretrained: bool) -> Described:
    hub, _, model = name.partition(":")
    try:
        return HUBS[hub](model, pretrained)
    except InputError:
        raise
    except Exception as error:  # each library raises its own kinds, and those of its HTTP client
        hint = " Check the name and the connection." * isinstance(error, OSError)
        raise InputError(f"Cannot get {name}: {with_place(error)}.{hint}") from error


def _timm(name: str, pretrained: bool) -> Described:
    timm = require("timm", "timm")
    name = name.removeprefix("timm/")
    net = timm.create_model(f"hf-hub:{name}" if "/" in name else name, pretrained=pretrained)
    data, subset = timm.data.resolve_model_data_config(net), timm.data.infer_imagenet_subset(net)
    classes = net.pretrained_cfg.get("label_names") or []
    if subset and not classes:
        classes = timm.data.ImageNetInfo(subset).label_descriptions()
    wanted = {"channels": data["input_size"][0], "size": data["input_size"][1:], "mean": data["mean"]}
    wanted |= {"std": data["std"], "crop": None if data["crop_mode"] == "squash" else min(1.0, data["crop_pct"])}
    return Described(net, wanted | _filter(data["interpolation"]), _distinct(classes))


def _torchvision(name: str, pretrained: bool) -> Described:
    models = require("torchvision.models", "torchvision")
    weights = models.get_model_weights(name).DEFAULT
    # Without weights, these two would otherwise be built differently.
    options = {"transform_input": True, "init_weights": False, "aux_logits": name == "inception_v3"}
    options = options if name in ("googlenet", "inception_v3") and not pretrained else {}
    net, steps = models.get_model(name, weights=weights if pretrained else None, **options), weights.transforms()
    wanted = {"size": steps.crop_size[0], "mean": steps.mean, "std": steps.std}
    wanted["crop"] = min(1.0, steps.crop_size[0] / steps.resize_size[0])
    return Described(net, wanted | _filter(steps.interpolation.value), _distinct(weights.meta["categories"]))


def _hugging_face(name: str, pretrained: bool) -> Described:
    library = _transformers()
    config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = library.AutoModelForImageClassification
    net = kind.from_pretrained(name, trust_remote_code=False).float() if pretrained else from_config(config.to_dict())
    steps = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    edge, size = steps["size"].get("shortest_edge"), [steps["size"].get(side) for side in ("height", "width")]
    wanted: dict[str, Any] = {"size": size, "channels": getattr(config, "num_channels", 3)}
    if steps.get("do_center_crop"):
        size, edge = [steps["crop_size"][side] for side in ("height", "width")], edge or size[0]
        wanted |= {"size": size, "crop": min(1.0, size[0] / edge)}
    elif edge:
        wanted |= {"size": edge, "crop": steps.get("crop_pct", 1.0) if edge < 384 else None}
    if steps.get("do_normalize"):
        wanted |= {"mean": steps["image_mean"], "std": steps["image_std"]}
    classes = _distinct([config.id2label[row] for row in range(config.num_labels)])
    rebuild = {k: v for k, v in config.to_dict().items() if k not in ("id2label", "label2id")}
    interpolation = "bicubic" if steps.get("resample") == PIL_BICUBIC else "bilinear"
    return Described(net, wanted | _filter(interpolation), classes, rebuild)


def from_config(config: Mapping[str, Any], classes: int | None = None) -> nn.Module:
    """An untrained Hugging Face network. Keys that can name code to import are dropped, as a file may supply them."""

    def safe(values: Mapping[str, Any]) -> dict[str, Any]:
        risky = ("implementation", "auto_map", "quantization", "remote", "kernel_config", "use_kernels")
        kept = {k: v for k, v in values.items() if not any(word in str(k) for word in risky)}
        return {k: safe(v) if isinstance(v, dict) else v for k, v in kept.items()}

    library = _transformers()
    built = library.AutoConfig.for_model(**safe(config))
    built.num_labels = classes or built.num_labels
    return library.AutoModelForImageClassification.from_config(built, trust_remote_code=False).float()


def under_module_names(net: nn.Module, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Hugging Face's checkpoints may name tensors differently from its modules."""
    if state.keys() == net.state_dict().keys():
        return state
    config = type(net.config).from_dict(net.config.to_dict())  # type: ignore[union-attr, operator]
    heads = [tensor for name, tensor in state.items() if name.startswith("classifier") and tensor.ndim == 2]
    config.num_labels = len(heads[-1]) if heads else config.num_labels
    kind: Any = type(net)
    loaded, report = kind.from_pretrained(None, config=config, state_dict=dict(state), output_loading_info=True)
    return state if report["missing_keys"] or report["unexpected_keys"] else loaded.state_dict()


def _transformers() -> Any:
    library = require("transformers", "hf")
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library


def _filter(name: str) -> dict[str, str]:
    return {"interpolation": "bicubic" if name == "bicubic" else "bilinear"}


def _distinct(names: Sequence[str]) -> list[str]:
    """ImageNet has two classes called crane."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({row})" for row, name in enumerate(names)]


HUBS: dict[str, Callable[[str, bool], Described]] = {"timm": _timm, "torchvision": _torchvision, "hf": _hugging_face}


def is_named(name: str) -> bool:
    return ":" in name and name.partition(":")[0] in HUBS
