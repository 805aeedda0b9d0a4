"""The result of `cutline.explain`, and its heatmaps."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageFilter

from cutline.apps.explain import rendering
from cutline.data.writers.drawing import draw_boxes, to_pixel_box
from cutline.encoders.features import Detection
from cutline.utils.filesystem import write_atomically

Box = Sequence[float]

_TILE_SIZE = 320
_SINGLE_TILE_SIZE = 768
_MIN_BRIGHTNESS = 0.12
# The decrease in log-probability that is drawn at full brightness, unless some patch causes a larger one.
_MIN_OCCLUSION_SCALE = 0.25
_LEGENDS = {
    "attention": "Bright areas are where the model attended when it generated each word.",
    "alignment": "The bright area is the region that each word is aligned to.",
    "occlusion": "Bright areas are where masking a patch of the image made each word less likely.",
    "": "There are no per-word heatmaps for this kind of caption.",
}


@dataclass(frozen=True)
class WordAttribution:
    text: str
    weights: npt.NDArray[np.float32]
    """One weight for each of `Explanation.region_boxes`."""
    sentinel_weight: float | None = None
    """The fraction of attention on the visual sentinel, and so on no region."""
    concept: str | None = None
    """The detected concept with the highest attention weight for this word."""

    @property
    def annotation(self) -> str:
        """The text that is shown next to the word. It may be empty."""
        if self.sentinel_weight is not None:
            return f"sentinel {self.sentinel_weight:.0%}"
        return f"attends to {self.concept}" if self.concept else ""


@dataclass(frozen=True)
class Explanation:
    image: Image.Image
    caption: str
    attribution_method: str
    """The source of the words' weights: "attention", "alignment" or "occlusion". Empty if there are none."""
    words: list[WordAttribution]
    detections: list[Detection]
    region_boxes: list[Box]
    """Left, top, right and bottom, normalized to [0, 1]. A box of zeros is padding."""
    region_captions: Sequence[str] = ()
    """The caption of each box, if `regions` or `box` was set."""

    @property
    def legend(self) -> str:
        return _LEGENDS[self.attribution_method]

    def save(self, file: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the heatmaps as a PNG image or a self-contained HTML page.

        Args:
            file: The output path. Its extension, .png or .html, selects the format.
            overwrite: If True, replace an existing file.
        """
        render = rendering.select_renderer(Path(file), overwrite)
        tiles = [rendering.Tile(self.render_boxes(), "", "")]
        for word in self.words:
            tiles.append(rendering.Tile(self.render_overlay(word), word.text, word.annotation))
        write_atomically(Path(file), render(self.caption, self._format_notes(), tiles))

    def render_overlay(self, word: WordAttribution) -> Image.Image:
        """Return a thumbnail of the image, darkened where the weights of `word` are low."""
        tile = self._create_thumbnail(_TILE_SIZE)
        return Image.composite(tile, Image.new("RGB", tile.size), self.render_heatmap(word, tile))

    def render_heatmap(self, word: WordAttribution, tile: Image.Image) -> Image.Image:
        """Return the weights of `word` as a blurred grayscale mask with the size of `tile`."""
        heatmap = np.zeros(tile.size[::-1], np.float32)
        for box, weight in zip(self.region_boxes, word.weights, strict=True):
            left, top, right, bottom = to_pixel_box(box, tile)
            heatmap[top:bottom, left:right] = np.maximum(heatmap[top:bottom, left:right], weight)
        min_scale = _MIN_OCCLUSION_SCALE if self.attribution_method == "occlusion" else 1e-9
        heatmap /= max(heatmap.max(), min_scale)
        brightness = _MIN_BRIGHTNESS + (1 - _MIN_BRIGHTNESS) * heatmap
        mask = Image.fromarray((255 * brightness).astype(np.uint8))
        return mask.filter(ImageFilter.GaussianBlur(max(tile.size) / 50))

    def render_boxes(self) -> Image.Image:
        """Return a thumbnail with the detections' boxes, or else the regions' unless they form a grid."""
        tile = self._create_thumbnail(_TILE_SIZE if self.words else _SINGLE_TILE_SIZE)
        labeled_boxes: list[tuple[str, Box]] = [
            (detection.label, detection.box) for detection in self.detections if detection.box
        ]
        region_boxes = [box for box in self.region_boxes if any(box)]
        is_grid = len({round(right - left, 2) for left, _, right, _ in region_boxes}) < 2
        if not labeled_boxes and not is_grid:
            labeled_boxes = [("", box) for box in region_boxes]
        draw_boxes(tile, labeled_boxes)
        return tile

    def _create_thumbnail(self, max_size: int) -> Image.Image:
        thumbnail = self.image.copy()
        thumbnail.thumbnail((max_size, max_size))
        return thumbnail

    def _format_notes(self) -> list[str]:
        """Return the lines of text under the heading."""
        if self.region_captions:
            return [f"{number}. {text}" for number, text in enumerate(self.region_captions, start=1)]
        notes = [self.legend]
        if self.detections:
            labels = (f"{detection.label} {detection.probability:.0%}" for detection in self.detections)
            notes.append(f"Detected: {', '.join(labels)}")
        return notes
