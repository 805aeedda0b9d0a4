"""A cache of the hub in which every model that Cutline uses by default is tiny."""

import json

import torch
import transformers
from synthetic_data import CELL_SIZE, GRID_SIZE
from tiny_model import TOKENIZER_CORPUS, save_tiny_model
from tokenizers import ByteLevelBPETokenizer, processors

from cutline.encoders.encoder import DEFAULT_ENCODER
from cutline.encoders.object_detector import DEFAULT_DETECTOR
from cutline.models.pretrained.smolvlm import DEFAULT_MODEL

REVISION = "0" * 40


def save_tiny_hub(cache):
    for name, save in {
        DEFAULT_MODEL: save_tiny_model,
        DEFAULT_ENCODER: save_siglip,
        DEFAULT_DETECTOR: save_detr,
    }.items():
        repository_directory = cache / f"models--{name.replace('/', '--')}"
        save(repository_directory / "snapshots" / REVISION)
        (repository_directory / "refs").mkdir()
        (repository_directory / "refs/main").write_text(REVISION)
    return cache


def save_siglip(directory):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TOKENIZER_CORPUS], special_tokens=["</s>"], show_progress=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 0)])
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.SiglipConfig(
        vision_config={**tower, "image_size": GRID_SIZE * CELL_SIZE, "patch_size": CELL_SIZE},
        text_config={**tower, "vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 16},
    )
    save_with_preprocessing(transformers.SiglipModel(config), directory)
    tokenizer.save(str(directory / "tokenizer.json"))


def save_detr(directory):
    """Its class bias makes every query detect a dog."""
    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 16}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = transformers.DetrForObjectDetection(
        transformers.DetrConfig(
            backbone_config=backbone, d_model=16, num_queries=2, id2label={0: "dog"}, **both
        )
    )
    with torch.no_grad():
        model.class_labels_classifier.bias[0] = 10
    save_with_preprocessing(model, directory)


def save_with_preprocessing(model, directory):
    model.save_pretrained(directory)
    preprocessing = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessing))
