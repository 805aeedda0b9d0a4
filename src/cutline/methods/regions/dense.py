"""DenseCap (Johnson, Karpathy and Fei-Fei, CVPR 2016): detect boxes, and generate a phrase for each.

Twelve anchors at each cell of the feature map propose a box and an objectness score. Bilinear sampling crops
each region of interest (RoI) from the map, differentiably in the box coordinates. A two-layer MLP embeds the
crop, and that embedding refines the box and the score, and initializes an LSTM.

Yang, Tang, Yang and Li (CVPR 2017) add two options. `context`: an LSTM on the whole image, whose output is
added to the region LSTM's. `joint`: a location LSTM that reads the phrase and refines the box again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.options import Options
from cutline.decoding.search import search_nbest
from cutline.encoders.boxes import apply_box_deltas, apply_nms, encode_box_deltas
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.errors import CutlineError
from cutline.layers.lstm import LSTMCell, LSTMState
from cutline.layers.region_proposal import LocalizationLayer, match_proposals
from cutline.layers.state import BatchedState
from cutline.methods.base import WordDecoderConfig, WordLevelDecoder, WordLevelModel
from cutline.models.caption_model import DenseCaptionModel
from cutline.models.teacher_forcing import TeacherForcingOutput, run_teacher_forcing
from cutline.storage.hub import read_json_config
from cutline.text.vocabulary import Vocabulary
from cutline.training.config import DropoutRate, Fraction, NonNegativeFloat, Recipe
from cutline.training.cross_entropy import compute_cross_entropy
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec
from cutline.training.stages import OptimizationStage, Stage, StepMetrics

_MAX_PROPOSALS = 64
_PROPOSAL_NMS_IOU_THRESHOLD = 0.7
_DEFAULT_REGION_COUNT = 10
_MAX_POSITIVE_PROPOSALS = 16  # Per image and training step.


class DenseConfig(WordDecoderConfig, frozen=True, kw_only=True):
    region_dropout: Annotated[DropoutRate, "Must be 0: boxes are cropped from the full feature map."] = 0.0
    context: Annotated[bool, "Condition each phrase on the whole image too."] = True
    joint: Annotated[bool, "Refine each box from its phrase (joint inference)."] = True
    nms_iou_threshold: Annotated[Fraction, "IoU threshold of non-maximum suppression."] = 0.3
    score_threshold: Annotated[Fraction, "Minimum probability of each box after the first."] = 0.5


@dataclass(frozen=True)
class RegionDecoderState(BatchedState):
    lstm_states: tuple[LSTMState, ...]


class RegionDecoder(WordLevelDecoder[RegionDecoderState]):
    """Its `features` are `(regions, 2, hidden)`: each region's embedding, and its image's embedding."""

    def __init__(self, config: DenseConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        # For each LSTM, the index in dimension 1 of `features` that initializes it.
        self.input_indices = [0]  # The region LSTM.
        if config.context:
            self.input_indices.append(1)  # The context LSTM.
        if config.joint:
            self.input_indices.append(0)  # The location LSTM.
        self.lstms = nn.ModuleList(
            LSTMCell(config.hidden_size, config.hidden_size) for _ in self.input_indices
        )
        self.box_regressor = nn.Linear(config.hidden_size, 4)
        nn.init.zeros_(self.box_regressor.weight)

    def init_state(self, features: Tensor, options: Options) -> RegionDecoderState:
        zero_state = LSTMState(*features.new_zeros(2, len(features), self.config.hidden_size))
        lstm_states = tuple(
            lstm([features[:, index]], zero_state)
            for lstm, index in zip(self.lstms, self.input_indices, strict=True)
        )
        return RegionDecoderState(lstm_states)

    def decode_step(self, token_ids: Tensor, state: RegionDecoderState) -> DecoderOutput[RegionDecoderState]:
        word_embedding = self.dropout(self.embed_tokens(token_ids[:, 0]))
        lstm_states = tuple(
            lstm([word_embedding], lstm_state)
            for lstm, lstm_state in zip(self.lstms, state.lstm_states, strict=True)
        )
        hidden = lstm_states[0].h
        if self.config.context:
            hidden = hidden + lstm_states[1].h
        extras = {}
        if self.config.joint:
            extras["box_deltas"] = self.box_regressor(lstm_states[-1].h)[:, None]
        return DecoderOutput(hidden[:, None], RegionDecoderState(lstm_states), extras)


class RoIOutput(NamedTuple):
    embeddings: Tensor
    """`(regions, 2, hidden)`, the `features` of `RegionDecoder`."""
    scores: Tensor
    """Objectness logits, `(regions,)`."""
    boxes: Tensor
    """Refined boxes, `(regions, 4)`."""


class DenseCap(WordLevelModel, DenseCaptionModel):
    config_class = DenseConfig

    def __init__(self, config: DenseConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        if config.region_dropout:
            raise CutlineError(f"dense needs `region_dropout=0`, not {config.region_dropout}.")
        if read_json_config(encoder.directory / "config.json").get("model_type") == "detr":
            raise CutlineError("dense needs an `encoder` with a feature grid, which DETR does not provide.")
        grid_size = round((encoder.shape[0] - 1) ** 0.5)
        self.localization = LocalizationLayer(self.feature_dim, config.hidden_size, grid_size)
        self.global_projection = nn.Linear(self.feature_dim, config.hidden_size)
        self.region_decoder = RegionDecoder(config, vocabulary, encoder)

    def initialize_from_data(self, training_data: TrainingData[Any]) -> None:
        super().initialize_from_data(training_data)
        self.region_decoder.initialize_from_data(training_data)

    def compute_feature_maps(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return feature maps `(images, channels, grid, grid)` and global embeddings `(images, hidden)`."""
        image_features = self.normalize_and_drop_features(features)
        feature_maps = self.localization.compute_feature_maps(image_features.regions)
        return feature_maps, self.global_projection(image_features.pooled)

    def pool_regions(self, feature_map: Tensor, global_embedding: Tensor, boxes: Tensor) -> RoIOutput:
        """Return the embeddings, scores and refined coordinates of `boxes` `(regions, 4)` in one image."""
        roi_embeddings, scores, deltas = self.localization.encode_rois(feature_map, boxes)
        embeddings = torch.stack([roi_embeddings, global_embedding.expand_as(roi_embeddings)], dim=1)
        return RoIOutput(embeddings, scores, apply_box_deltas(boxes, deltas))

    def run_joint_inference(
        self, region_embeddings: Tensor, phrases: Sequence[Sequence[int]], boxes: Tensor
    ) -> tuple[TeacherForcingOutput, Tensor]:
        """Return the teacher forcing output of `phrases`, and `boxes` as refined by the location LSTM."""
        outputs = run_teacher_forcing(self.region_decoder, region_embeddings, phrases, range(len(phrases)))
        if not self.config.joint:
            return outputs, boxes
        lengths = outputs.positions.new_tensor([len(phrase) for phrase in phrases])
        is_last_token = outputs.positions + 1 == lengths[outputs.caption_indices]
        deltas = outputs.sum_by_caption(outputs.extras["box_deltas"].float() * is_last_token[:, None])
        return outputs, apply_box_deltas(boxes, deltas)

    @torch.inference_mode()
    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        feature_maps, global_embeddings = self.compute_feature_maps(features)
        scores, boxes = self.localization.propose_boxes(feature_maps)
        return [
            self._caption_proposals(
                feature_maps[row],
                global_embeddings[row],
                scores[row],
                boxes[row],
                options.get_row_options(row),
            )
            for row in range(len(feature_maps))
        ]

    def _caption_proposals(
        self, feature_map: Tensor, global_embedding: Tensor, scores: Tensor, boxes: Tensor, options: Options
    ) -> list[Hypothesis]:
        """Return a hypothesis for each selected region of one image, highest score first."""
        iou_threshold = self.config.nms_iou_threshold
        proposals = boxes[apply_nms(boxes, scores, _PROPOSAL_NMS_IOU_THRESHOLD, _MAX_PROPOSALS)]
        rois = self.pool_regions(feature_map, global_embedding, proposals)
        probabilities = rois.scores.sigmoid().tolist()
        indices = apply_nms(rois.boxes, rois.scores, iou_threshold, options.regions or options.n)
        if options.min_score is None:
            # The best region is kept whatever its score, since it is the image's caption.
            threshold = self.config.score_threshold
            indices = indices[:1] + [index for index in indices[1:] if probabilities[index] >= threshold]
        else:
            indices = [index for index in indices if probabilities[index] >= options.min_score]
        if not indices:
            return []

        nbest_lists = search_nbest(self.region_decoder, rois.embeddings[indices], replace(options, n=1))
        indices = [index for index, nbest in zip(indices, nbest_lists, strict=True) if nbest]
        phrases = [nbest[0] for nbest in nbest_lists if nbest]
        if not phrases:
            return []

        _, final_boxes = self.run_joint_inference(
            rois.embeddings[indices], [phrase.token_ids for phrase in phrases], rois.boxes[indices]
        )
        final_boxes = final_boxes.clamp(0, 1)
        return [
            phrases[row]._replace(
                rerank_score=probabilities[indices[row]], box=tuple(final_boxes[row].tolist())
            )
            for row in apply_nms(final_boxes, rois.scores[indices], iou_threshold, len(indices))
        ]

    @torch.inference_mode()
    def caption_boxes(self, features: Tensor, boxes: Tensor, options: Options) -> list[list[Hypothesis]]:
        [feature_map], [global_embedding] = self.compute_feature_maps(features)
        rois = self.pool_regions(feature_map, global_embedding, boxes.to(feature_map.device))
        return search_nbest(self.region_decoder, rois.embeddings, options)

    def get_default_options(self, detail: bool = False) -> Options:
        return replace(super().get_default_options(detail), regions=_DEFAULT_REGION_COUNT)


class DenseRecipe(Recipe, frozen=True, kw_only=True):
    box_weight: Annotated[
        NonNegativeFloat, "Weight of the objectness and box regression losses, relative to the phrase loss."
    ] = 1.0


def build_stages(model: DenseCap, training_data: TrainingData[DenseRecipe]) -> list[Stage]:
    recipe = training_data.recipe
    examples = [example for example in training_data.examples if example.boxes]
    if not examples:
        raise CutlineError("dense needs phrases with boxes, as in Visual Genome's region_descriptions.json.")

    def compute_loss(batch: Batch) -> StepMetrics:
        feature_maps, global_embeddings = model.compute_feature_maps(batch.features)
        batch_scores, batch_boxes = model.localization.propose_boxes(feature_maps)
        objectness_losses = []
        positive_samples = []
        phrases = []
        for example_index, feature_map, global_embedding, scores, boxes in zip(
            batch.example_indices, feature_maps, global_embeddings, batch_scores, batch_boxes, strict=True
        ):
            example = examples[example_index]
            target_boxes = boxes.new_tensor(example.boxes)
            positives, target_indices, negatives, sampled_negatives = match_proposals(
                boxes.detach(), target_boxes, _MAX_POSITIVE_PROPOSALS
            )
            positive_count = len(positives)
            roi_indices = torch.cat([positives, sampled_negatives])
            rois = model.pool_regions(feature_map, global_embedding, boxes[roi_indices])
            proposal_loss = _compute_objectness_loss(scores[positives], scores[negatives])
            roi_loss = _compute_objectness_loss(*rois.scores.tensor_split([positive_count]))
            objectness_losses.append(proposal_loss + roi_loss)
            positive_samples.append(
                (
                    rois.embeddings[:positive_count],
                    boxes[positives],
                    rois.boxes[:positive_count],
                    target_boxes[target_indices],
                )
            )
            phrases += [
                training_data.encode_target(example.captions[index]) for index in target_indices.tolist()
            ]

        embeddings, proposals, refined_boxes, target_boxes = map(
            torch.cat, zip(*positive_samples, strict=True)
        )
        outputs, final_boxes = model.run_joint_inference(embeddings, phrases, refined_boxes)
        predictions = [proposals, refined_boxes]
        if model.config.joint:
            predictions.append(final_boxes)
        # Errors are relative to the target box, not to the anchor, so that they scale as IoU does.
        errors = [encode_box_deltas(target_boxes, predicted_boxes) for predicted_boxes in predictions]
        regression_loss = sum(nn.functional.smooth_l1_loss(error, 0 * error, beta=0.1) for error in errors)
        phrase_loss = compute_cross_entropy(outputs, recipe)
        box_loss = torch.stack(objectness_losses).mean() + regression_loss
        return {"loss": phrase_loss + recipe.box_weight * box_loss, "phrases": phrase_loss, "boxes": box_loss}

    region_data = replace(training_data, examples=examples)
    return [
        OptimizationStage("regions", compute_loss, list(model.parameters()), region_data, is_pretraining=True)
    ]


def _compute_objectness_loss(positive_logits: Tensor, negative_logits: Tensor) -> Tensor:
    """Return the logistic loss, with equal total weight for the positive and the negative class."""
    positive_loss = nn.functional.softplus(-positive_logits).mean()
    negative_loss = nn.functional.softplus(negative_logits).sum() / max(len(negative_logits), 1)
    return positive_loss + negative_loss


METHOD = MethodSpec(
    DenseCap, DenseRecipe(batch_size=16, learning_rate=2e-3, max_validation_images=50), build_stages
)
