"""Count the people that the default model's styles hallucinate, on COCO images that contain no person.

    python benchmarks/voices.py COCO/captions_val.json COCO/val

The styles are not allowed to add the nouns that the hallucination count searches for. So this also counts
pronouns, and prints the captions for inspection.
"""

import re
import sys
from pathlib import Path

from caption_quality import format_hallucinated_people, has_no_person, read_references

import cutline

PRONOUN_PATTERN = re.compile(r"\b(he|she|him|his|her|hers|himself|herself)\b", re.IGNORECASE)


def main(caption_file, image_directory):
    references = read_references(Path(caption_file))
    captioner = cutline.load()
    data = {
        str(Path(image_directory, name)): texts for name, texts in references.items() if has_no_person(texts)
    }
    for style in ("", *captioner.model.styles):
        scores = cutline.evaluate(captioner, data, split="all", style=style)
        captions = {
            Path(image).name: text for image, text in zip(scores.images, scores.captions, strict=True)
        }
        pronoun_count = sum(bool(PRONOUN_PATTERN.search(text)) for text in captions.values())
        people = format_hallucinated_people(captions, references)
        print(f"{style or 'plain'}: people {people}, pronouns {pronoun_count}")
        print(*(f"  {text}" for text in captions.values() if style), sep="\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
