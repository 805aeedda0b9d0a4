"""Compare generation options for the default model, on training images that its soft prompt never saw.

python benchmarks/caption_settings.py COCO    where COCO contains train/ and captions_train.json
"""

import sys
from pathlib import Path
from typing import Any

from caption_quality import format_quality, read_references
from train_soft_prompt import encode_files

import cutline
from cutline.models.generation import generate_captions

OPTION_VARIANTS: list[dict[str, Any]] = [
    {},
    {"opening": ()},
    {"beam": 1},
    {"beam": 2},
    {"length_penalty": 0.5},
    {"length_penalty": 0},
    {"best": True},
]


def main(coco):
    references = read_references(coco / "captions_train.json")
    captioner = cutline.load()
    names = sorted(name for name in references if len(references[name]) >= 5)
    features = encode_files(captioner.model, [coco / "train" / name for name in names])
    for overrides in OPTION_VARIANTS:
        results = generate_captions(captioner.model, features, captioner.resolve_options(**overrides))
        captions = {name: caption.text for name, caption in zip(names, results, strict=True)}
        print(f"{overrides or 'default'}: {format_quality(captions, references)}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
