"""Generated scenes with captions, and tiny randomly initialized image encoders."""

import json
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

CELL_SIZE = 8
GRID_SIZE = 7
MAT_COLORS = {"red": (230, 30, 30), "blue": (30, 30, 230)}
ANIMAL_COLORS = {"dog": (240, 240, 20), "cat": (20, 220, 20), "man": (0, 0, 0)}
STYLE_SUFFIXES = {"funny": " plotting mischief", "sweet": " deeply in love"}
# These use only words in the tiny pretrained model's vocabulary.
STYLE_ADAPTER_SUFFIXES = {"funny": ", runs on", "sweet": ", in the park"}


class Scene(NamedTuple):
    image: Image.Image
    caption: str
    object_cells: dict  # Maps "mat" and "animal" to the indices of the grid cells that each covers.


def create_scene(seed):
    """Return a scene with a mat and an animal: two colored squares placed randomly on a noisy background."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(118, 138, (GRID_SIZE * CELL_SIZE, GRID_SIZE * CELL_SIZE, 3), np.uint8)
    mat_color = rng.choice(list(MAT_COLORS))
    animal = rng.choice(list(ANIMAL_COLORS))
    object_cells = {}
    object_colors = {"mat": MAT_COLORS[mat_color], "animal": ANIMAL_COLORS[animal]}
    for (object_name, rgb), position in zip(object_colors.items(), rng.permutation(9), strict=False):
        top, left = 2 * (position // 3), 2 * (position % 3)
        pixels[top * CELL_SIZE : (top + 2) * CELL_SIZE, left * CELL_SIZE : (left + 2) * CELL_SIZE] = rgb
        object_cells[object_name] = [(top + dy) * GRID_SIZE + left + dx for dy in (0, 1) for dx in (0, 1)]
    return Scene(Image.fromarray(pixels), f"A {mat_color} mat and a {animal}.", object_cells)


def save_scenes(directory, seeds, transform_caption=str):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        scene = create_scene(seed)
        scene.image.save(directory / f"{seed:04}.png")
        (directory / f"{seed:04}.txt").write_text(transform_caption(scene.caption), encoding="utf-8")
    return directory


def save_style_corpus(directory, name, suffix, scene_directory, paired):
    """Save the captions in `scene_directory` with `suffix` appended, and return the file's path.

    If `paired`, the file is a CSV of images and captions. Otherwise it has one caption per line.
    """
    captions = {
        path.stem: path.read_text().replace(".", f"{suffix}.")
        for path in sorted(scene_directory.glob("*.txt"))
    }
    if paired:
        corpus_path = directory / f"{name}.csv"
        lines = ["image,caption", *(f"{stem}.png,{caption}" for stem, caption in captions.items())]
    else:
        corpus_path = directory / f"{name}.txt"
        lines = sorted(captions.values())
    corpus_path.write_text("\n".join(lines))
    return corpus_path


def get_scene_regions(scene):
    """Return a dict from each object's phrase to its box `(x, y, width, height)` in pixels."""
    _, mat_color, _, _, _, animal = scene.caption.rstrip(".").split()
    phrases = {"mat": f"A {mat_color} mat.", "animal": f"A {animal}."}
    regions = {}
    for object_name, cells in scene.object_cells.items():
        row, column = divmod(int(cells[0]), GRID_SIZE)
        regions[phrases[object_name]] = (column * CELL_SIZE, row * CELL_SIZE, 2 * CELL_SIZE, 2 * CELL_SIZE)
    return regions


def save_regions(scene_directory):
    """Save the regions of the scenes in `scene_directory` in Visual Genome's format, and return the path."""
    entries = [
        {
            "id": path.stem,
            "regions": [
                {"phrase": phrase, **dict(zip(("x", "y", "width", "height"), box, strict=True))}
                for phrase, box in get_scene_regions(create_scene(int(path.stem))).items()
            ],
        }
        for path in sorted(scene_directory.glob("*.png"))
    ]
    regions_path = scene_directory.with_name(f"{scene_directory.name}-regions.json")
    regions_path.write_text(json.dumps(entries))
    return regions_path


def save_tiny_encoder(directory, model_type="siglip_vision_model", seed=0):
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = {
        "siglip_vision_model": {**tower, "image_size": GRID_SIZE * CELL_SIZE, "patch_size": CELL_SIZE},
        "vit": {**tower, "image_size": 56, "patch_size": 4},
        "dinov2": {**tower, "patch_size": 14},
        "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]},
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **settings[model_type])
    model = transformers.AutoModel.from_config(config)
    for name, weight in model.named_parameters():
        # Zero the self-attention output, so that a cell's features depend only on that cell's pixels.
        if "out_proj" in name and "head" not in name:
            torch.nn.init.zeros_(weight)
    model.save_pretrained(directory)
    preprocessing = {"image_mean": [0.5, 0.45, 0.5], "image_std": [0.5, 0.5, 0.4]}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return directory


def save_unpaired_text(scene_directory, transform_caption=str):
    """Save the captions in `scene_directory`, sorted and without image names, and return the file's path."""
    texts = sorted(transform_caption(path.read_text()) for path in scene_directory.glob("*.txt"))
    text_path = scene_directory.with_name(f"{scene_directory.name}-text.txt")
    text_path.write_text("\n\n".join(texts))
    return text_path
