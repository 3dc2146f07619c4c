"""Tiny Hugging Face models, saved as their publishers save them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")


TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


IMAGES = {"image_size": 16, "patch_size": 4}


def lively(net):
    """Fresh weights are so small that positions and tokens would hardly matter."""
    for parameter in net.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    return net.eval()


def publish(folder, net):
    lively(net).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=0, image_std=1).save_pretrained(folder)
    return f"hf:{folder}"


def publish_towers(folder, family):
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    tokenizer = transformers.CLIPTokenizer(vocab={word: row for row, word in enumerate(words)}, merges=[])
    tokenizer.save_pretrained(folder)
    text = {**TINY, "vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    sizes = {"projection_dim": 8} if family == "CLIP" else {}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=TINY | IMAGES, **sizes)
    return publish(folder, getattr(transformers, f"{family}Model")(config))
