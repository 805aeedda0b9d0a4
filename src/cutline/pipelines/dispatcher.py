"""The pipelines for the `keywords`, `box`, `regions` and `paragraph` options."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from PIL import Image
from torch import Tensor

from cutline.data.caption import Caption
from cutline.data.images import normalize_box
from cutline.data.readers.captions import format_name_list
from cutline.data.writers import try_read_tags
from cutline.data.writers.reports import escape_control_characters
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.lexical_constraints import can_generate_phrase
from cutline.decoding.options import KEYWORD_BEAM_SIZE, Options
from cutline.encoders.boxes import compute_area
from cutline.encoders.features import Detection
from cutline.encoders.object_detector import ObjectDetector
from cutline.errors import ImageError
from cutline.metrics.coco_categories import get_category_synonyms
from cutline.models.caption_model import CaptionModel, DenseCaptionModel
from cutline.models.generation import generate_captions, select_caption, to_caption
from cutline.pipelines.croppable_image import CroppableImage
from cutline.pipelines.keyword_proposal import KeywordProposer
from cutline.pipelines.paragraphs import compose_paragraph
from cutline.text.sentences import count_words, has_words

log = logging.getLogger(__name__)

CaptionPipeline = Callable[[Sequence[CroppableImage], Options], list[Caption]]

_DEFAULT_KEYWORD_COUNT = 5
_DETECTION_THRESHOLD = 0.7
_MIN_OBJECT_AREA_FRACTION = 0.002  # A model cannot recognize an object in a smaller fraction of the image.
_CROP_MARGIN = 0.1
_MAX_PARAGRAPH_REGIONS = 4


class PipelineDispatcher:
    """Runs `model` on crops of an image or with keywords. Each pipeline returns one `Caption` per image."""

    def __init__(self, model: CaptionModel) -> None:
        self._model = model

    def select_pipeline(self, options: Options) -> CaptionPipeline | None:
        """Return the pipeline that `options` request, or None for a single pass over the whole image."""
        if options.keywords:
            return self._run_keyword_pipeline
        if options.box:
            return self._run_box_pipeline
        if options.regions:
            return self._run_region_pipeline
        if options.paragraph:
            return self._run_paragraph_pipeline
        return None

    def _run_keyword_pipeline(self, images: Sequence[CroppableImage], options: Options) -> list[Caption]:
        features = self._encode_images([image.pil_image for image in images])
        proposals: Sequence[Sequence[str] | ImageError]
        if options.keywords == "auto":
            proposals = self._proposer.propose_keywords(images, features)
        else:
            proposals = [try_read_tags(image.file) for image in images]
        captions = []
        for image, image_features, proposal in zip(images, features, proposals, strict=True):
            if isinstance(proposal, ImageError):
                captions.append(Caption(error=proposal.reason))
            else:
                keywords = self._select_keywords(image, proposal, options)
                captions.append(self._caption_each_keyword(image_features, keywords, options))
        return captions

    def _select_keywords(self, image: CroppableImage, proposal: Sequence[str], options: Options) -> list[str]:
        """Return the first usable keywords of `proposal`, or [""] for one unconstrained caption."""
        max_count = options.n if options.n > 1 else _DEFAULT_KEYWORD_COUNT
        keywords = [word for word in proposal if self._is_usable_keyword(word, options)][:max_count] or [""]
        skipped_tags = [word for word in proposal if word not in keywords]
        if options.keywords == "xmp" and skipped_tags:
            file_name = escape_control_characters(str(image.file))
            log.warning("%s: no caption for %s.", file_name, format_name_list(skipped_tags))
        return keywords

    def _caption_each_keyword(self, features: Tensor, keywords: Sequence[str], options: Options) -> Caption:
        """Caption one image once per keyword. Return the best caption, with the others as alternatives."""
        repeated_features = features.expand(len(keywords), *features.shape)
        results = self._caption_with_keywords(repeated_features, keywords, options)
        captions = [
            replace(caption, keyword=keyword or None)
            for caption, keyword in zip(results, keywords, strict=True)
            if caption.text
        ]
        if not captions:
            return replace(results[0], alternatives=())
        captions.sort(key=lambda caption: -(caption.score or 0))
        return replace(captions[0], alternatives=tuple(captions[1:]))

    def _run_box_pipeline(self, images: Sequence[CroppableImage], options: Options) -> list[Caption]:
        return [self._caption_box(image, options) for image in images]

    def _caption_box(self, image: CroppableImage, options: Options) -> Caption:
        box = normalize_box(options.box, image.original_size)
        if not box:
            width, height = image.original_size
            return Caption(error=f"`box` lies outside its {width}x{height} pixels")
        if isinstance(self._model, DenseCaptionModel):
            features = self._encode_images([image.pil_image])
            [hypotheses] = self._model.caption_boxes(features, torch.tensor([box]), options)
            caption = select_caption(self._model, hypotheses, options)
        else:
            [caption] = generate_captions(self._model, self._encode_images([image.crop_box(box)]), options)
        return replace(caption, box=image.to_pixel_box(box), size=image.original_size)

    def _run_region_pipeline(self, images: Sequence[CroppableImage], options: Options) -> list[Caption]:
        features = self._encode_images([image.pil_image for image in images])
        if isinstance(self._model, DenseCaptionModel):
            results = self._model.generate(features, options.with_n(1))
            return [
                self._create_dense_caption(image, hypotheses, options)
                for image, hypotheses in zip(images, results, strict=True)
            ]
        image_captions = self._caption_whole_images(features, options)
        captions = []
        for image, caption, objects in zip(images, image_captions, self._detect_objects(images), strict=True):
            regions = self._caption_regions(image, objects[: options.regions], options)
            captions.append(replace(caption, regions=tuple(regions), size=image.original_size))
        return captions

    def _create_dense_caption(
        self, image: CroppableImage, hypotheses: Sequence[Hypothesis], options: Options
    ) -> Caption:
        """Return a dense model's best region caption for the image, with all of them as `regions`."""
        regions = tuple(
            replace(
                to_caption(self._model, hypothesis, options), box=image.to_pixel_box(hypothesis.box or ())
            )
            for hypothesis in hypotheses
        )
        if not regions:
            return Caption(
                error="the model generated no region caption that the options allow", size=image.original_size
            )
        return replace(
            regions[0], alternatives=regions[1 : options.n], regions=regions, size=image.original_size
        )

    def _run_paragraph_pipeline(self, images: Sequence[CroppableImage], options: Options) -> list[Caption]:
        features = self._encode_images([image.pil_image for image in images])
        image_captions = self._caption_whole_images(features, options)
        paragraphs = []
        for image, caption, objects in zip(images, image_captions, self._detect_objects(images), strict=True):
            largest_by_label: dict[str, Detection] = {}
            for detection in sorted(objects, key=_compute_detection_area, reverse=True):
                largest_by_label.setdefault(detection.label, detection)
            main_objects = list(largest_by_label.values())[:_MAX_PARAGRAPH_REGIONS]
            regions = self._caption_regions(image, main_objects, options)
            if caption.error:
                paragraphs.append(caption)
            else:
                paragraphs.append(compose_paragraph(caption, regions, image.original_size))
        return paragraphs

    def _caption_whole_images(self, features: Tensor, options: Options) -> list[Caption]:
        """All rows get one sampling key, so a seeded result does not depend on its index in the batch."""
        return generate_captions(self._model, features, options, [0] * len(features))

    def _caption_regions(
        self, image: CroppableImage, detections: Sequence[Detection], options: Options
    ) -> list[Caption]:
        """Caption each detection's crop, with its class synonyms as the keyword. Failed ones are omitted."""
        if not detections:
            return []
        crops = [image.crop_box(detection.box or (), _CROP_MARGIN) for detection in detections]
        keywords = []
        for detection in detections:
            synonyms = get_category_synonyms().get(detection.label, [detection.label])
            keywords.append("|".join(word for word in synonyms if self._is_usable_keyword(word, options)))
        region_options = replace(options, keyword=(), style="", beam=max(options.beam, KEYWORD_BEAM_SIZE))
        captions = self._caption_with_keywords(self._encode_images(crops), keywords, region_options)
        return [
            replace(caption, keyword=detection.label, box=image.to_pixel_box(detection.box or ()))
            for caption, detection in zip(captions, detections, strict=True)
            if caption.text
        ]

    def _caption_with_keywords(
        self, features: Tensor, keywords: Sequence[str], options: Options
    ) -> list[Caption]:
        """Return one caption per row of `features`, with that row's keyword added. "" adds no keyword."""
        base_options = replace(options, n=1, keywords="", regions=0, paragraph=False)
        row_options = tuple(replace(base_options, keyword=(*options.keyword, word)) for word in keywords)
        return generate_captions(self._model, features, replace(base_options, per_image_options=row_options))

    def _is_usable_keyword(self, word: str, options: Options) -> bool:
        """Return whether `word` can be generated, with all keywords in less than half of `max_length`."""
        if options.is_sampling or "|" in word or not has_words(word):
            return False
        word_count = count_words(word) + sum(map(count_words, options.keyword))
        if word_count >= options.max_length // 2:
            return False
        return can_generate_phrase(word, self._model.tokenizer, options)

    def _detect_objects(self, images: Sequence[CroppableImage]) -> Iterator[list[Detection]]:
        """Yield each image's detections, without those below `_MIN_OBJECT_AREA_FRACTION`."""
        pil_images = [image.pil_image for image in images]
        for objects in self._detector.detect_objects(pil_images, _DETECTION_THRESHOLD):
            yield [
                detection
                for detection in objects
                if _compute_detection_area(detection) >= _MIN_OBJECT_AREA_FRACTION
            ]

    def _encode_images(self, pil_images: Sequence[Image.Image]) -> Tensor:
        encoder = self._model.encoder
        batch_size = encoder.device_config.image_batch_size
        features = []
        for start in range(0, len(pil_images), batch_size):
            pixels = [encoder.preprocess_image(image) for image in pil_images[start : start + batch_size]]
            features.append(encoder.encode(pixels))
        return torch.cat(features)

    @cached_property
    def _detector(self) -> ObjectDetector:
        return ObjectDetector(self._model.encoder.device_config)

    @cached_property
    def _proposer(self) -> KeywordProposer:
        return KeywordProposer(self._model, self._detector)


def _compute_detection_area(detection: Detection) -> float:
    """Return the area of its box as a fraction of the image."""
    return float(compute_area(torch.tensor(detection.box)))
