"""A SmolVLM with random weights, small enough to compile in seconds, and random images for it."""

import json

import numpy as np
import torch
from PIL import Image
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForImageTextToText, Idefics3Config, SmolVLMConfig

IMAGE_SIZE = 32
SPECIAL_TOKENS = [
    "<|im_start|>",
    "<end_of_utterance>",
    "<fake_token_around_image>",
    "<global-img>",
    "<image>",
]
TOKENIZER_CORPUS = "A An Two man woman dog cat sits runs on in the a red blue mat park with and."


def save_tiny_model(directory, model_type="idefics3"):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [f" {TOKENIZER_CORPUS}"] * 2, special_tokens=SPECIAL_TOKENS, show_progress=False
    )
    dimensions = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "initializer_range": 0.2,
    }
    config_class = {"idefics3": Idefics3Config, "smolvlm": SmolVLMConfig}[model_type]
    config = config_class(
        vision_config={**dimensions, "num_attention_heads": 2, "image_size": IMAGE_SIZE, "patch_size": 8},
        text_config={
            **dimensions,
            "model_type": "llama",
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "vocab_size": tokenizer.get_vocab_size(),
        },
        image_token_id=SPECIAL_TOKENS.index("<image>"),
        pad_token_id=0,
        scale_factor=2,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        model.model.connector.modality_projection.proj.weight.normal_(std=0.2)
        # Whole-word tokens get large logits and byte tokens small ones, so that the output resembles text.
        model.lm_head.weight.normal_(std=0.01)
        word_token_ids = sorted(
            {*tokenizer.encode(f" {TOKENIZER_CORPUS}").ids, SPECIAL_TOKENS.index("<end_of_utterance>")}
        )
        model.lm_head.weight[word_token_ids] = 0.5 * torch.randn(
            len(word_token_ids), dimensions["hidden_size"]
        )
    model.save_pretrained(directory)
    tokenizer.save(str(directory / "tokenizer.json"))
    preprocessor_config = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3]}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
    return directory


def create_random_image(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(pixels).resize((IMAGE_SIZE, IMAGE_SIZE))
