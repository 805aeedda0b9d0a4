"""Propose keywords for an image, from the words that a model can generate."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor, nn

from cutline.encoders.features import Detection
from cutline.encoders.object_detector import ObjectDetector
from cutline.metrics.coco_categories import get_category, get_category_synonyms
from cutline.metrics.language import is_english
from cutline.metrics.meteor.stemmer import stem_word
from cutline.models.caption_model import CaptionModel
from cutline.pipelines.croppable_image import CroppableImage
from cutline.retrieval.siglip_scorer import Matcher
from cutline.text.chunks import get_part_of_speech
from cutline.text.vocabulary import Vocabulary

_MAX_VOCABULARY_SIZE = 500
_DETECTION_THRESHOLD = 0.8
_CONCEPT_THRESHOLD = 0.5
_MIN_MATCH_Z_SCORE = 2.5  # Standard deviations above the image's mean similarity to the vocabulary.


class KeywordProposer:
    """Proposes keywords for `keywords="auto"`, from these sources in order:

    1. The object detector's classes, each under its synonym with the highest SigLIP similarity.
    2. The concepts that the captioning model itself detects.
    3. The word with the highest SigLIP similarity.
    4. Other words above `_MIN_MATCH_Z_SCORE` that are not detector classes. An object of a class that the
       detector did not find is seldom present.
    """

    def __init__(self, model: CaptionModel, detector: ObjectDetector) -> None:
        self._model = model
        self._detector = detector
        self._matcher = Matcher.from_device_config(model.encoder.device_config)
        self.vocabulary = build_keyword_vocabulary(model)

    def propose_keywords(
        self, croppable_images: Sequence[CroppableImage], features: Tensor
    ) -> list[list[str]]:
        """Return each image's keywords, best first. `features` are from the captioning model's encoder."""
        if not self.vocabulary:
            return [[] for _ in croppable_images]
        pil_images = [image.pil_image for image in croppable_images]
        encoder = self._matcher.encoder
        pixels = [encoder.preprocess_image(image) for image in pil_images]
        similarities = self._matcher.embed_images(encoder.encode(pixels)) @ self._word_embeddings.T
        z_scores = nn.functional.layer_norm(similarities, [len(self.vocabulary)], eps=1e-9)  # (batch, words)
        objects = self._detector.detect_objects(pil_images, _DETECTION_THRESHOLD)
        return [
            self._select_keywords(image_z_scores, image_objects, image_features)
            for image_z_scores, image_objects, image_features in zip(
                z_scores.tolist(), objects, features, strict=True
            )
        ]

    def _select_keywords(
        self, z_scores: Sequence[float], objects: Sequence[Detection], features: Tensor
    ) -> list[str]:
        """Return the keywords of one image, with one word per category."""
        ranked_words = sorted(zip(z_scores, self.vocabulary, strict=True), reverse=True)
        best_synonyms = {get_category(word): word for _, word in reversed(ranked_words)}
        candidates = [
            best_synonyms[detection.label] for detection in objects if detection.label in best_synonyms
        ]
        concepts = self._model.get_detections(features[None])
        candidates += [concept.label for concept in concepts if concept.probability > _CONCEPT_THRESHOLD]
        _, best_word = ranked_words[0]
        candidates.append(best_word)
        candidates += [
            word
            for z_score, word in ranked_words
            if z_score > _MIN_MATCH_Z_SCORE and get_category(word) not in get_category_synonyms()
        ]

        keywords_by_stem: dict[str, str] = {}
        for word in candidates:
            if word in self.vocabulary:
                keywords_by_stem.setdefault(stem_word(get_category(word)), word)
        return list(keywords_by_stem.values())

    @cached_property
    def _word_embeddings(self) -> Tensor:
        return self._matcher.embed_words([word.lower() for word in self.vocabulary])


def build_keyword_vocabulary(model: CaptionModel) -> list[str]:
    """Return a trained model's most frequent nouns, or for a pretrained model COCO's category synonyms."""
    if not isinstance(model.tokenizer, Vocabulary):
        return [name for names in get_category_synonyms().values() for name in names]
    words = [word for word in map(str.strip, model.tokenizer.tokens) if word.isalpha()]
    if is_english(words[:50]):
        words = [word for word in words if get_part_of_speech(word).startswith("NN")]
    return list(dict.fromkeys(words))[:_MAX_VOCABULARY_SIZE]
