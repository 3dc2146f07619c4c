"""CLIP and SigLIP as classifiers. The text tower runs once, on a prompt for each class, and becomes a linear head."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.support.errors import InputError, listing

PROMPT = "a photo of a {}"
FAMILIES = ("clip", "siglip")  # by Hugging Face's model_type
KEY = "zero_shot"  # of such a network's config in a model's file
PROMPTS_AT_ONCE = 64


class Prompts(NamedTuple):
    classes: Sequence[str]
    template: str
    independent: bool  # whether each class gets a sigmoid of its own, in place of a softmax over all


class ZeroShot(nn.Module):
    """The image tower, and a head on its embedding e, N×D: logits = W (√D e / ‖e‖) + b.

    The factor √D gives the features the size that a LayerNorm's have, so that the usual learning rates suit the head.
    """

    def __init__(self, towers: Any, classes: int) -> None:
        super().__init__()
        self.vision_model = towers.vision_model
        self.visual_projection = getattr(towers, "visual_projection", nn.Identity())
        width = getattr(self.visual_projection, "out_features", towers.config.vision_config.hidden_size)
        self.classifier = nn.Linear(width, classes)
        self._length = math.sqrt(width)

    def forward(self, images: Tensor) -> Tensor:
        pooled = self.vision_model(pixel_values=images, interpolate_pos_encoding=True).pooler_output
        embeddings = self.visual_projection(pooled).float()
        return self.classifier(self._length * F.normalize(embeddings, dim=1))


def has_text_tower(config: Any) -> bool:
    """Whether the config is a CLIP or SigLIP with its text tower, which a fine-tuned classifier no longer has."""
    fine_tuned = any(kind.endswith("ForImageClassification") for kind in config.architectures or ())
    return config.model_type in FAMILIES and not fine_tuned


def saved_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config that rebuilds the image tower. The text tower, no longer needed, gets no layers or vocabulary."""
    kept = {name: config[name] for name in ("model_type", "vision_config", "projection_dim") if name in config}
    return {KEY: kept | {"text_config": {"num_hidden_layers": 0, "vocab_size": 1}}}


@torch.no_grad()
def with_text_head(towers: Any, tokenizer: Any, prompts: Prompts) -> ZeroShot:
    """Build a zero-shot classifier. Class k's logit is s cos(e, t_k) + b, so head row k is s t_k / (‖t_k‖ √D)."""
    if prompts.independent and not hasattr(towers, "logit_bias"):
        raise InputError("CLIP only ranks classes against each other. To decide on each by itself, use SigLIP.")
    batches = _tokenised(towers.config, tokenizer, prompts)
    texts = torch.cat([towers.get_text_features(**batch).pooler_output for batch in batches])
    net = ZeroShot(towers, len(texts))
    net.classifier.weight.copy_(towers.logit_scale.exp() * F.normalize(texts, dim=1) / math.sqrt(texts.shape[1]))
    net.classifier.bias.fill_(float(getattr(towers, "logit_bias", 0)))
    return net


def _tokenised(config: Any, tokenizer: Any, prompts: Prompts) -> list[Mapping[str, Tensor]]:
    if "{}" not in prompts.template:
        raise InputError(f"The prompt '{prompts.template}' has no {{}} to stand for the class, as in '{PROMPT}'.")
    # All were trained on lower case, but SigLIP 2's tokenizer does not convert to it.
    texts = [prompts.template.replace("{}", str(name).replace("_", " ")).lower() for name in prompts.classes]
    most = config.text_config.max_position_embeddings
    seen: dict[tuple[int, ...], str] = {}
    for name, tokens in zip(prompts.classes, map(tuple, tokenizer(texts)["input_ids"]), strict=True):
        if len(tokens) > most:
            raise InputError(f"The prompt for '{name}' has {len(tokens)} tokens, and the network reads {most}.")
        if tokens in seen:
            both = listing(map(repr, (seen[tokens], name)))
            raise InputError(f"The network reads the classes {both} as the same words. Name them apart, in English.")
        seen[tokens] = name
    # SigLIP reads its answer off the last position, so it needs the padding that it was trained with.
    padding = "max_length" if config.model_type == "siglip" else "longest"
    starts = range(0, len(texts), PROMPTS_AT_ONCE)
    options = {"padding": padding, "max_length": most, "truncation": True, "return_tensors": "pt"}
    return [tokenizer(texts[start : start + PROMPTS_AT_ONCE], **options) for start in starts]
