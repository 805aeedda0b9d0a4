"""The concept detector and its training stage, shared by the methods that detect words before decoding."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn

from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.encoders.features import Detection, ImageFeatures
from cutline.errors import CutlineError
from cutline.layers.concept_detector import ConceptDetector, Pooling
from cutline.methods.base import WordLevelModel
from cutline.methods.recurrent.show_tell import ShowTellConfig
from cutline.text.sentences import has_words
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import Dimension, PositiveFloat, Recipe
from cutline.training.cross_entropy import build_cross_entropy_stages
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.stages import OptimizationStage, Stage, StepMetrics

_DETECTOR_HIDDEN_SIZE = 512
_MAX_DETECTIONS = 10
_STOP_WORDS = frozenset(
    """a an the of on in at to with and or is are be as by for from into onto that it its his her their
    there this while next has have 's""".split()  # noqa: SIM905
)


class ConceptConfig(ShowTellConfig, frozen=True, kw_only=True):
    num_concepts: Annotated[Dimension, "Number of most frequent words that the detector learns."] = 1000


class ConceptRecipe(Recipe, frozen=True, kw_only=True):
    detector_epochs: Annotated[PositiveFloat, "Training epochs of the word detector."] = 4.0
    detector_learning_rate: Annotated[PositiveFloat, "Learning rate of the word detector."] = 2e-3


class ConceptDetectorMixin(WordLevelModel):
    """Adds a multi-label classifier of concepts. A concept is a content word, or a group of its forms."""

    pooling: ClassVar[Pooling] = "whole"

    def __init__(self, config: Any, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        concept_count = min(config.num_concepts, len(vocabulary))
        self.detector = ConceptDetector(
            self.feature_dim, _DETECTOR_HIDDEN_SIZE, concept_count, len(vocabulary), self.pooling
        )

    def select_concepts(self, training_data: TrainingData[Any]) -> list[list[int]]:
        """Return the token ids of each concept, most frequent concept first."""
        return group_content_words(self.vocabulary, key=str.lower)

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        super().initialize_from_data(training_data)
        concepts = self.select_concepts(training_data)
        if not concepts:
            raise CutlineError(
                "the training captions contain no content word for the word detector to learn."
            )
        batch = training_data.get_sample_batch()
        self.detector.assign_concepts(concepts)
        labels = self.detector.build_labels(batch.caption_token_ids, batch.image_indices)
        self.detector.initialize_bias(labels, region_count=self.encoder.shape[0] - 1)

    def update_from_data(self, training_data: TrainingData[Any]) -> None:
        """Assign the most frequent concepts of the new captions. Existing concepts keep their indices."""
        token_counts = Counter(chain.from_iterable(training_data.encode_all_captions()))

        def count_occurrences(concept: list[int]) -> int:
            return sum(token_counts[token_id] for token_id in concept)

        concepts = [concept for concept in self.select_concepts(training_data) if count_occurrences(concept)]
        self.detector.assign_concepts(sorted(concepts, key=count_occurrences, reverse=True))

    def get_pretrained_modules(self) -> list[nn.Module]:
        return [self.detector]

    @torch.no_grad()
    def predict_concept_probabilities(self, image_features: ImageFeatures) -> Tensor:
        """Return probabilities `(images, concepts)`. Unassigned concept indices get 0."""
        probabilities: Tensor = self.detector(image_features).sigmoid() * self.detector.concept_mask
        return probabilities

    def get_detections(self, features: Tensor) -> list[Detection]:
        return self.get_top_concepts(features, _MAX_DETECTIONS)

    def get_top_concepts(self, features: Tensor, top_k: int) -> list[Detection]:
        """Return the `top_k` most probable concepts of the first image in `features`."""
        probabilities = self.predict_concept_probabilities(self.normalize_and_drop_features(features))[0]
        top_probabilities, top_indices = probabilities.topk(min(top_k, int(self.detector.concept_mask.sum())))
        return [
            Detection(self.get_concept_name(index), probability)
            for index, probability in zip(top_indices.tolist(), top_probabilities.tolist(), strict=True)
        ]

    def get_concept_name(self, concept_index: int) -> str:
        return self.vocabulary.tokens[self.detector.concept_token_ids[concept_index]].strip()


def group_content_words(vocabulary: Vocabulary, key: Callable[[str], Hashable]) -> list[list[int]]:
    """Return token ids grouped by `key(lowercase word)`, without stop words and punctuation."""
    groups = defaultdict(list)
    for token_id, token in enumerate(vocabulary.tokens):
        word = token.strip().lower()
        if has_words(word) and word not in _STOP_WORDS:
            groups[key(word)].append(token_id)
    return list(groups.values())


def build_detector_stage(
    model: ConceptDetectorMixin, training_data: TrainingData[Recipe]
) -> OptimizationStage:
    """Return a stage of binary cross-entropy. A label is 1 if any caption of the image has the concept."""
    detector = model.detector

    def compute_loss(batch: Batch) -> StepMetrics:
        logits = detector(model.normalize_and_drop_features(batch.features))
        labels = detector.build_labels(batch.caption_token_ids, batch.image_indices)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / len(labels)
        return {"loss": loss}

    return OptimizationStage(
        "word detector", compute_loss, list(detector.parameters()), training_data, is_pretraining=True
    )


def build_detector_pretraining_stage(
    model: ConceptDetectorMixin, training_data: TrainingData[ConceptRecipe]
) -> OptimizationStage:
    """Return the detector stage with the recipe's `detector_*` settings instead of the decoder's."""
    recipe = training_data.recipe
    detector_data = training_data.replace_recipe_fields(
        epochs=recipe.detector_epochs,
        learning_rate=recipe.detector_learning_rate,
        optimizer="adamw",
        weight_decay=0.1,
    )
    return build_detector_stage(model, detector_data)


def build_detector_and_decoder_stages(model: Any, training_data: TrainingData[ConceptRecipe]) -> list[Stage]:
    return [
        build_detector_pretraining_stage(model, training_data),
        *build_cross_entropy_stages(model, training_data),
    ]
