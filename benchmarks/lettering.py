"""Measure the smallest text that the default model reads, at int8's lower resolution and at full resolution.

python benchmarks/lettering.py

Each image is one rendered word on a plain background, so the word cannot be guessed from context.
"""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import cutline
from cutline.runtime.device import select_device_config

WORDS = """harbour bakery library garage museum tickets laundry station pharmacy invoice weather ferry
    kitchen orchard theatre camping""".split()  # noqa: SIM905
IMAGE_SIZE = 1024
FONT_SIZES = (0.015, 0.02, 0.03, 0.05)  # As a fraction of IMAGE_SIZE.


def render_word(word, font_size, rng):
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), tuple(rng.integers(190, 256, 3)))
    font = ImageFont.load_default(font_size * IMAGE_SIZE)
    ImageDraw.Draw(image).text(tuple(rng.integers(100, 700, 2)), word.title(), "black", font)
    return image


def count_recognized_words(captioner: cutline.Captioner, font_size):
    rng = np.random.default_rng(0)
    images = [render_word(word, font_size, rng) for word in WORDS]
    answers = captioner.caption_many(images, prompt="What does the text say?", beam=1, max_length=12)
    return sum(word in answer.text.lower() for word, answer in zip(WORDS, answers, strict=True))


if __name__ == "__main__":
    for precision in ("auto", select_device_config().to_float_precision().precision):
        captioner = cutline.load(precision=precision)
        counts = (
            f"{font_size:.1%}: {count_recognized_words(captioner, font_size)}" for font_size in FONT_SIZES
        )
        print(f"{precision}, of {len(WORDS)} words:", *counts, sep="  ", flush=True)
