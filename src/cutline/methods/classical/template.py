"""Baby Talk (Kulkarni et al., CVPR 2011): a CRF labels the objects in an image, and fills a template.

Each box has an object o_j and an attribute t_j, and each pair of boxes a preposition r_jk. They maximize

    sum_j [u(o_j) + u(t_j) + b(t_j, o_j)]  +  sum_{j<k} [u(r_jk) + b(o_j, r_jk, o_k)]

The unary potential u is a detector score, or for a preposition a function of the two boxes. b is a
co-occurrence log-probability from the training captions. The terms' weights are tuned on held-out images.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, combinations, pairwise, product
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.nbest import create_text_hypothesis, filter_and_rank
from cutline.decoding.options import MAX_WORDS, Options
from cutline.encoders.boxes import compute_area, compute_intersection
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.encoders.features import Detection
from cutline.layers.concept_detector import compute_noisy_or
from cutline.methods.base import AllRegionsConfig
from cutline.methods.chunking import chunk_captions
from cutline.methods.concepts.concept_base import ConceptDetectorMixin, build_detector_stage
from cutline.metrics.cider import compute_cider
from cutline.metrics.coco_categories import get_category
from cutline.metrics.meteor.stemmer import stem_word
from cutline.metrics.pairs import CandidateReferencePairs
from cutline.text.chunks import Chunk
from cutline.text.ptb import tokenize_lines
from cutline.text.vocabulary import UNK_TOKEN_ID, Vocabulary
from cutline.training.config import Dimension, Fraction, Recipe
from cutline.training.dataloader import TrainingData
from cutline.training.method import MethodSpec
from cutline.training.rewards import tokenize_references
from cutline.training.stages import FitStage, Stage

# Each output preposition, and the caption words that count as an occurrence of it.
PREPOSITIONS = {
    "above": "above over",
    "under": "under below beneath underneath",
    "beside": "beside by next to alongside against",
    "near": "near with at around behind front toward towards and",
    "on": "on onto atop top across along down",
    "in": "in into inside through",
}
_MAX_BOXES = 3
_MAX_LABELS_PER_BOX = 3
_REGION_LOGIT_MARGIN = 2.5  # A box encloses the regions whose logit is within this margin of the maximum.
_MAX_TUNING_IMAGES = 200
_CANDIDATE_WEIGHTS = (0.25, 0.5, 1.0, 2.0)


class TemplateConfig(AllRegionsConfig, frozen=True, kw_only=True):
    num_concepts: Annotated[Dimension, "Number of most frequent nouns and adjectives to detect."] = 300
    score_threshold: Annotated[Fraction, "Detection threshold for each object after the first."] = 0.5


class ObjectCandidate(NamedTuple):
    box: Tensor
    logits: Tensor
    """The logit of each concept in the box, (concepts,)."""
    labels: list[int]
    """The concept indices of the most probable nouns."""


class CRFAssignment(NamedTuple):
    score: float
    objects: tuple[int, ...]
    """For each box, the concept index of its noun."""
    attributes: list[int]
    """For each box, the concept index of its adjective. The number of concepts means no adjective."""
    prepositions: list[int]
    """For each pair of boxes, an index into `PREPOSITIONS`."""


def compute_preposition_scores(first_box: Tensor, second_box: Tensor) -> Tensor:
    """Return u(r) for "the first is r the second", for each r in `PREPOSITIONS`."""
    intersection = compute_intersection(first_box, second_box)
    containment = intersection / compute_area(first_box).clamp(min=1e-6)
    center_offset = (second_box[:2] + second_box[2:] - first_box[:2] - first_box[2:]) / 2
    distance = center_offset.square().sum().sqrt()
    dx, dy = nn.functional.normalize(center_offset, dim=0)  # dy > 0 if the first box is above the second.
    above, under, beside = (1 - containment) * torch.stack([dy.relu(), (-dy).relu(), dx.abs()]).square()
    near = (1 - distance).relu() / 2
    on = (containment + dy.relu() * (intersection > 0)) / 2
    return (torch.stack([above, under, beside, near, on, containment]) + 0.02).log()


class TemplateModel(ConceptDetectorMixin):
    config_class = TemplateConfig
    pooling = "noisy-or"
    supports_warm_start = False

    def __init__(
        self, config: TemplateConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder
    ) -> None:
        super().__init__(config, vocabulary, encoder)
        concept_count = len(self.detector.concept_token_ids)
        self.is_noun = nn.Buffer(torch.zeros(concept_count, dtype=torch.bool))
        self.is_plural = nn.Buffer(torch.zeros(concept_count, dtype=torch.bool))
        self.takes_indefinite_article = nn.Buffer(torch.zeros(concept_count, dtype=torch.bool))
        # b(t, o), indexed [o, t]. The last column is for no attribute.
        self.attribute_logprobs = nn.Buffer(torch.zeros(concept_count, concept_count + 1))
        # b(o, r, o'), indexed [o, o', r].
        self.relation_logprobs = nn.Buffer(torch.zeros(concept_count, concept_count, len(PREPOSITIONS)))
        self.crf_weights = nn.Buffer(torch.ones(4))  # The weights of u(t), b(t, o), u(r) and b(o, r, o').

    def select_concepts(self, training_data: TrainingData[Any]) -> list[list[int]]:
        """Return the most frequent head nouns and adjectives, and fit the buffers that describe their use."""
        sentences = list(chain.from_iterable(chunk_captions(training_data, "template")))
        phrases = [chunk for sentence in sentences for chunk in sentence if _is_noun_phrase(chunk)]
        tag_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        indefinite_counts: Counter[str] = Counter()
        for phrase in phrases:
            noun = _get_head_noun(phrase)
            tag_counts[noun][phrase.tags[-1]] += 1
            if phrase.tokens[0].strip() in ("a", "an"):
                indefinite_counts[noun] += 1
            for adjective in _extract_adjectives(phrase):
                tag_counts[adjective]["JJ"] += 1

        token_ids = {word: self.encode_caption(word)[0] for word in tag_counts if word.isalpha()}
        words = [word for word in token_ids if token_ids[word] != UNK_TOKEN_ID]
        words.sort(key=lambda word: token_ids[word])  # Token ids are in order of frequency.
        concept_indices = {word: index for index, word in enumerate(words[: len(self.is_noun)])}
        for word, index in concept_indices.items():
            singular_count = tag_counts[word]["NN"]
            plural_count = tag_counts[word]["NNS"]
            self.is_noun[index] = singular_count + plural_count > tag_counts[word]["JJ"]
            self.is_plural[index] = plural_count > singular_count
            self.takes_indefinite_article[index] = (
                3 * indefinite_counts[word] > singular_count + 3 * plural_count
            )
        self._fit_cooccurrence_tables(phrases, sentences, concept_indices)
        return [[token_ids[word]] for word in concept_indices] if self.is_noun.any() else []

    def _fit_cooccurrence_tables(
        self, phrases: list[Chunk], sentences: list[list[Chunk]], concept_indices: dict[str, int]
    ) -> None:
        attribute_counts = torch.zeros(self.attribute_logprobs.shape).numpy()
        for phrase in phrases:
            noun = _get_head_noun(phrase)
            if noun in concept_indices:
                adjective_indices = [
                    concept_indices[word] for word in _extract_adjectives(phrase) if word in concept_indices
                ]
                attribute_counts[concept_indices[noun], adjective_indices or -1] += 1
        self.attribute_logprobs.copy_(_compute_smoothed_logprobs(torch.from_numpy(attribute_counts)))

        relation_counts = torch.zeros(self.relation_logprobs.shape).numpy()
        for sentence in sentences:
            for first_noun, preposition, second_noun in _extract_relations(sentence):
                if first_noun in concept_indices and second_noun in concept_indices:
                    first_index = concept_indices[first_noun]
                    second_index = concept_indices[second_noun]
                    relation_counts[first_index, second_index, preposition] += 1
        self.relation_logprobs.copy_(_compute_smoothed_logprobs(torch.from_numpy(relation_counts)))

    def find_object_candidates(self, features: Tensor) -> Iterator[list[ObjectCandidate]]:
        """Yield each image's candidates: for each of its most probable nouns, a box around its regions."""
        image_features = self.normalize_and_drop_features(features)
        region_logits = self.detector.compute_region_logits(image_features)
        for logits, boxes in zip(region_logits, image_features.boxes.float(), strict=True):
            probabilities = compute_noisy_or(logits).sigmoid() * self.is_noun
            candidates: list[ObjectCandidate] = []
            while len(candidates) < _MAX_BOXES and (
                not candidates or probabilities.max() > self.config.score_threshold
            ):
                candidate = self._create_candidate(int(probabilities.argmax()), logits, boxes)
                candidates.append(candidate)
                # Suppress the labels' categories, so that "dog", "dogs" and "puppy" give one object.
                probabilities[torch.isin(self._category_ids, self._category_ids[candidate.labels])] = 0
            yield candidates

    def _create_candidate(self, noun: int, region_logits: Tensor, region_boxes: Tensor) -> ObjectCandidate:
        """Return the box for the concept `noun`, labeled with it and with nouns that score nearly as high."""
        is_in_box = region_logits[:, noun] > region_logits[:, noun].max() - _REGION_LOGIT_MARGIN
        box = torch.cat([region_boxes[is_in_box, :2].amin(dim=0), region_boxes[is_in_box, 2:].amax(dim=0)])
        box_logits = compute_noisy_or(region_logits[is_in_box])
        noun_logits = box_logits.masked_fill(~self.is_noun, -torch.inf)
        top_logits, top_indices = noun_logits.topk(min(_MAX_LABELS_PER_BOX, int(self.is_noun.sum())))
        labels = top_indices[top_logits > box_logits[noun] - 1].tolist()
        return ObjectCandidate(box, box_logits, list(dict.fromkeys([noun, *labels])))

    @cached_property
    def _category_ids(self) -> Tensor:
        """(concepts,): equal for concepts with the same COCO category or stem."""
        categories = [
            stem_word(get_category(self.get_concept_name(index))) for index in range(len(self.is_noun))
        ]
        return torch.tensor(list(map(categories.index, categories)), device=self.is_noun.device)

    def enumerate_assignments(self, candidates: Sequence[ObjectCandidate]) -> Iterator[CRFAssignment]:
        """Yield the best assignment for each choice of distinct object labels.

        Given the objects, each attribute and each preposition can be maximized independently.
        """
        u_t, b_t, u_r, b_r = self.crf_weights.tolist()
        # For each box, by label: the score with the best attribute, and that attribute.
        node_scores: list[dict[int, float]] = []
        node_attributes: list[dict[int, int]] = []
        for candidate in candidates:
            labels = candidate.labels
            adjective_logits = candidate.logits.masked_fill(
                self.is_noun | ~self.detector.concept_mask, -torch.inf
            )
            # The padded entry is no attribute, with a score of 0. The bonus of 2 lets a confident adjective
            # outweigh its low prior.
            unary_scores = nn.functional.pad(adjective_logits + 2, (0, 1))
            scores, best_attributes = (u_t * unary_scores + b_t * self.attribute_logprobs[labels]).max(1)
            scores += nn.functional.logsigmoid(candidate.logits[labels])
            node_scores.append(dict(zip(labels, scores.tolist(), strict=True)))
            node_attributes.append(dict(zip(labels, best_attributes.tolist(), strict=True)))
        geometry_scores = {
            (j, k): u_r * compute_preposition_scores(candidates[j].box, candidates[k].box)
            for j, k in combinations(range(len(candidates)), 2)
        }

        for objects in product(*node_scores):
            if len(set(objects)) < len(objects):
                continue
            edge_scores = [
                geometry + b_r * self.relation_logprobs[objects[j], objects[k]]
                for (j, k), geometry in geometry_scores.items()
            ]
            node_total = sum(node_scores[j][label] for j, label in enumerate(objects))
            edge_total = sum(float(edge.max()) for edge in edge_scores)
            yield CRFAssignment(
                score=node_total + edge_total,
                objects=objects,
                attributes=[node_attributes[j][label] for j, label in enumerate(objects)],
                prepositions=[int(edge.argmax()) for edge in edge_scores],
            )

    def render_sentence(self, assignment: CRFAssignment) -> str:
        """Return a sentence that lists the objects, followed by a sentence for each pair of objects."""
        objects = assignment.objects
        noun_phrases = list(map(self._render_noun_phrase, objects, assignment.attributes))
        object_list = noun_phrases[-1]
        if len(noun_phrases) > 1:
            object_list = f"{', '.join(noun_phrases[:-1])} and {object_list}"
        sentences = [f"There {self._get_copula(objects[0])} {object_list}"]
        for (first, second), index in zip(combinations(objects, 2), assignment.prepositions, strict=True):
            preposition = list(PREPOSITIONS)[index]
            subject = self.get_concept_name(first)
            sentences.append(
                f"The {subject} {self._get_copula(first)} {preposition} the {self.get_concept_name(second)}"
            )
        return ". ".join(sentences)

    def _render_noun_phrase(self, noun: int, adjective: int) -> str:
        text = self.get_concept_name(noun)
        if adjective != len(self.is_noun):
            text = f"{self.get_concept_name(adjective)} {text}"
        if not self.takes_indefinite_article[noun]:
            return f"the {text}"
        return f"an {text}" if text[0].lower() in "aeiou" else f"a {text}"

    def _get_copula(self, noun: int) -> str:
        return "are" if self.is_plural[noun] else "is"

    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        results = []
        for row, candidates in enumerate(self.find_object_candidates(features)):
            assignments = list(self.enumerate_assignments(candidates))
            hypotheses = [create_text_hypothesis(text) for text in map(self.render_sentence, assignments)]
            scores = [assignment.score for assignment in assignments]
            results.append(filter_and_rank(hypotheses, scores, options.get_row_options(row)))
        return results

    def get_default_options(self, detail: bool = False) -> Options:
        return super().get_default_options(detail).apply_overrides(beam=1, max_length=MAX_WORDS)

    def get_detections(self, features: Tensor) -> list[Detection]:
        [candidates] = self.find_object_candidates(features)
        best_assignment = max(self.enumerate_assignments(candidates))
        return [
            Detection(
                label=self.get_concept_name(noun),
                probability=float(candidate.logits[noun].sigmoid()),
                box=tuple(candidate.box.tolist()),
            )
            for noun, candidate in zip(best_assignment.objects, candidates, strict=True)
        ]


def _compute_smoothed_logprobs(counts: Tensor) -> Tensor:
    """Return log-probabilities over the last dimension, smoothed toward the marginal over dimension 0."""
    marginal = nn.functional.normalize(counts.sum(dim=0) + 0.1, p=1, dim=-1)
    return nn.functional.normalize(counts + 2 * marginal, p=1, dim=-1).log()


def _is_noun_phrase(chunk: Chunk) -> bool:
    return chunk.chunk_type == "NP" and chunk.tags[-1] in ("NN", "NNS")


def _get_head_noun(phrase: Chunk) -> str:
    return phrase.tokens[-1].strip()


def _extract_adjectives(phrase: Chunk) -> list[str]:
    tagged_words = zip(map(str.strip, phrase.tokens), phrase.tags, strict=True)
    return [word for word, tag in tagged_words if tag == "JJ" and word != "and"]


def _extract_relations(sentence: list[Chunk]) -> Iterator[tuple[str, int, str]]:
    """Yield (earlier noun, preposition index, noun) for each noun that follows a preposition."""
    for position, (previous_chunk, chunk) in enumerate(pairwise(sentence)):
        if not _is_noun_phrase(chunk):
            continue
        previous_words = {token.strip() for token in previous_chunk.tokens}
        for preposition_index, synonyms in enumerate(PREPOSITIONS.values()):
            if previous_words & set(synonyms.split()):
                for earlier_phrase in filter(_is_noun_phrase, sentence[:position]):
                    yield _get_head_noun(earlier_phrase), preposition_index, _get_head_noun(chunk)


def tune_crf_weights(model: TemplateModel, training_data: TrainingData[Any]) -> None:
    """Set `model.crf_weights` by one pass of coordinate ascent on held-out CIDEr."""
    max_images = min(_MAX_TUNING_IMAGES, training_data.recipe.max_validation_images)
    tuning_data = training_data.replace_recipe_fields(max_validation_images=max_images).create_tuning_data()
    candidates_by_image = [
        candidates
        for batch in tuning_data.iter_sequential_batches()
        for candidates in model.find_object_candidates(batch.features)
    ]
    references = tokenize_references(tuning_data.examples)

    def evaluate_cider() -> float:
        captions = tokenize_lines(
            model.render_sentence(max(model.enumerate_assignments(candidates)))
            for candidates in candidates_by_image
        )
        return compute_cider(CandidateReferencePairs(captions, references)).compute_corpus_scores()["CIDEr"]

    for index in range(len(model.crf_weights)):
        trials = []
        for weight in _CANDIDATE_WEIGHTS:
            model.crf_weights[index] = weight
            trials.append((evaluate_cider(), weight == 1, weight))  # A tie prefers the default weight, 1.
        _, _, best_weight = max(trials)
        model.crf_weights[index] = best_weight


def build_stages(model: TemplateModel, training_data: TrainingData[Recipe]) -> list[Stage]:
    return [
        build_detector_stage(model, training_data),
        FitStage("weights", lambda: tune_crf_weights(model, training_data)),
    ]


METHOD = MethodSpec(TemplateModel, Recipe(epochs=4, learning_rate=2e-3, optimizer="adamw"), build_stages)
