"""A stand-in for `Captioner` that loads no model."""

from pathlib import Path

from cutline.data.caption import Caption
from cutline.data.dataset import read_dataset
from cutline.decoding.options import Options


class FakeCaptioner:
    def __init__(self):
        self.fingerprint = "Draft"
        self.captioned_names = []
        self.before_image = lambda image: None

    def resolve_options(self, detail=False, **overrides):
        return Options().apply_overrides(**overrides)

    def iter_caption_batches(self, images, options, batch_size=None):
        for image in images:
            self.before_image(image)
            if image.is_file() and image.stat().st_size:
                self.captioned_names.append(image.name)
                yield [Caption(f"{self.fingerprint} of {image.stem}.", -1.0, -0.5, file=image)]
            else:
                yield [Caption(file=image, error="not an image")]


def read_training_captions(directory):
    """Return what `cutline train` would learn from, by file name."""
    return {Path(example.name).name: example.captions for example in read_dataset(directory).examples}
