"""Beyond Narrative Description (Liu, Fu, Kato and Yoshikawa, ACM MM 2018): generate a poem for an image.

1. A joint embedding: linear maps of the image and of the mean of a poem's line vectors, with a ranking loss.
2. A GRU that is initialized from the image embedding and has a line break token, trained with XE.
3. Two critics. C_m: paired, unpaired or generated. C_p: poetic, disordered, paragraphic or generated.
4. Policy gradient on  R = lambda C_m(paired) + (1 - lambda) C_p(poetic),  alternating with critic updates.

Unpaired poems are split into stanzas, which SigLIP assigns to the images as pseudo-labels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Annotated

import torch
from torch import Tensor, nn

from cutline.data.dataset import Example
from cutline.decoding.decoder import DecoderOutput, LogitsProcessor
from cutline.decoding.guidance import WordBonusProcessor
from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.options import Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.errors import CutlineError
from cutline.layers.discriminators import ImageTextDiscriminator, LSTMDiscriminator
from cutline.layers.dropout import Dropout
from cutline.layers.sentence_encoder import TokenSequences
from cutline.layers.state import BatchedState
from cutline.methods.word_prior_base import WordPriorConfig, WordPriorDecoder
from cutline.retrieval.scorer import DualEncoder
from cutline.text import poetry
from cutline.text.vocabulary import UNK_TOKEN_ID, Vocabulary
from cutline.training import adversarial
from cutline.training.composite_reward import create_composite_reward, get_reward_names, parse_reward_terms
from cutline.training.config import DropoutRate, NonNegativeFloat, SmallPositiveInt
from cutline.training.cross_entropy import compute_likelihood_loss
from cutline.training.dataloader import Batch, TrainingData
from cutline.training.method import MethodSpec, ProvidedInputs
from cutline.training.policy_gradient import compute_leave_one_out_baseline, compute_policy_gradient_loss
from cutline.training.pseudo_labeling import assign_pseudo_captions
from cutline.training.ranking_losses import compute_hinge_ranking_loss
from cutline.training.stages import OptimizationStage, Stage, StepMetrics
from cutline.training.validation import ReferenceFreeMetric

_CRITIC_NAMES = ("pair", "style")
_RANKING_MARGIN = 0.2
_LINES_PER_STANZA = 4
_WORD_BONUS_SCALE = 1.5
_STANZAS_PER_IMAGE = 5
_SINKHORN_BALANCE = 1.0  # Fully balanced: a stanza assigned to many images would be memorized.


class PoemConfig(WordPriorConfig, frozen=True, kw_only=True):
    word_dropout: Annotated[DropoutRate, "Fraction of input words replaced by the unknown token."] = 0.1


@dataclass(frozen=True)
class PoemGeneratorState(BatchedState):
    h: Tensor
    word_similarities: Tensor


class PoemGenerator(WordPriorDecoder[PoemGeneratorState], DualEncoder):
    config_class = PoemConfig

    def __init__(self, config: PoemConfig, vocabulary: Vocabulary, encoder: PretrainedImageEncoder) -> None:
        super().__init__(config, vocabulary, encoder)
        hidden_size = config.hidden_size
        gru_size = 2 * hidden_size
        self.image_projection = nn.Linear(self.feature_dim, hidden_size)
        self.line_embedding = nn.EmbeddingBag(len(vocabulary), hidden_size)
        self.text_projection = nn.Sequential(Dropout(0.2), nn.Linear(hidden_size, hidden_size))
        self.init_state_projection = nn.Linear(hidden_size, gru_size)
        self.gru = nn.GRUCell(hidden_size, gru_size)
        # Units with a high update gate bias retain the image over the whole poem.
        self.gru.bias_hh.data[gru_size : 2 * gru_size] = torch.linspace(-1, 6, gru_size)
        self.state_projection = nn.Linear(gru_size, hidden_size)

    @classmethod
    def get_vocabulary_corpora(
        cls, captions: Sequence[str], unpaired_texts: Sequence[str]
    ) -> Sequence[Sequence[str]]:
        poems = [*select_poems(captions, bool(unpaired_texts)), *unpaired_texts]
        return [[poetry.join_poem_lines(poem) for poem in poems]]

    def get_pretrained_modules(self) -> list[nn.Module]:
        return [self.image_projection, self.line_embedding, self.text_projection]

    def embed_images(self, features: Tensor) -> Tensor:
        pooled_features = self.normalize_and_drop_features(features).pooled
        return nn.functional.normalize(self.image_projection(pooled_features).float())

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return unit vectors `(poems, hidden)`: the projected mean of each poem's line embeddings."""
        lines = []
        line_to_poem = []
        for poem_index, text in enumerate(texts):
            for line in poetry.split_poem_lines(text) or [""]:
                lines.append(self.encode_caption(line) or [UNK_TOKEN_ID])
                line_to_poem.append(poem_index)
        token_ids = torch.tensor(list(chain.from_iterable(lines)), device=self.token_embedding.device)
        line_offsets = token_ids.new_tensor([0, *accumulate(map(len, lines[:-1]))])
        line_embeddings = self.line_embedding(token_ids, line_offsets).tanh()
        poem_indices = token_ids.new_tensor(line_to_poem)
        sums = line_embeddings.new_zeros(len(texts), line_embeddings.shape[1])
        means = sums.index_add(0, poem_indices, line_embeddings) / poem_indices.bincount()[:, None]
        return nn.functional.normalize(self.text_projection(means).float())

    def init_state(self, features: Tensor, options: Options) -> PoemGeneratorState:
        image_embedding = self.embed_images(features).to(self.token_embedding.dtype)
        h = self.init_state_projection(self.config.hidden_size**0.5 * image_embedding).tanh()
        return PoemGeneratorState(h, self.compute_word_similarities(features))

    def decode_step(self, token_ids: Tensor, state: PoemGeneratorState) -> DecoderOutput[PoemGeneratorState]:
        h = self.gru(self.dropout(self.embed_tokens(token_ids[:, 0])), state.h)
        hidden = torch.cat([self.state_projection(self.dropout(h)), state.word_similarities], dim=1)
        return DecoderOutput(hidden[:, None], replace(state, h=h))

    def encode_caption(self, caption: str) -> list[int]:
        return super().encode_caption(poetry.join_poem_lines(caption))

    def format_caption(self, hypothesis: Hypothesis, options: Options) -> str:
        return "\n".join(poetry.split_poem_lines(hypothesis.text))

    def get_default_options(self, detail: bool = False) -> Options:
        options = super().get_default_options(detail)
        emphasis = 15.0 if self.word_prior else None
        return options.apply_overrides(no_repeat=2, length_penalty=1.0, max_length=48, emphasis=emphasis)

    def create_logits_processor(self, features: Tensor, options: Options) -> LogitsProcessor | None:
        """Add a bonus for words that are similar to the image, since few training poems name its content."""
        if not options.emphasis:
            return super().create_logits_processor(features, options)
        word_bonuses = _WORD_BONUS_SCALE * (self.compute_word_similarities(features).float() - 1).relu()
        return WordBonusProcessor(word_bonuses, options.emphasis)


class PoemRecipe(adversarial.AdversarialRecipe, frozen=True, kw_only=True):
    epochs: Annotated[
        NonNegativeFloat, "Cross-entropy epochs. With --from, 0 runs only adversarial training."
    ] = 4.0
    embedding_epochs: Annotated[NonNegativeFloat, "Pretraining epochs of the embedding."] = 4.0
    reward: Annotated[str, "pair, style, siglip, FILE.py:FUNCTION, or a mix of them."] = "pair=0.8,style=0.2"
    num_samples: Annotated[SmallPositiveInt, "Poems sampled per image."] = 4

    def __post_init__(self) -> None:
        parse_reward_terms(self.reward, _CRITIC_NAMES, allow_metrics=False)
        if self.num_samples < 2:
            raise CutlineError("poem needs `samples` of 2 or more: its baseline averages the other samples.")


def validate_inputs(recipe: PoemRecipe, provided_inputs: ProvidedInputs) -> None:
    if not (provided_inputs.has_text or provided_inputs.has_captions):
        raise CutlineError("poem needs `text` with poems, or images whose captions are poems.")


def select_poems(captions: Sequence[str], has_unpaired_poems: bool) -> list[str]:
    """Return the captions that count as poems: all, or if `has_unpaired_poems`, those with several lines."""
    return [text for text in captions if not has_unpaired_poems or len(poetry.split_poem_lines(text)) > 1]


def pair_images_with_poems(training_data: TrainingData[PoemRecipe]) -> list[Example]:
    """Return the examples with poems as their captions: their real ones, or else pseudo-labelled stanzas."""
    inputs = training_data.auxiliary_inputs
    stanzas = [
        stanza for poem in inputs.unpaired_texts for stanza in poetry.split_stanzas(poem, _LINES_PER_STANZA)
    ]
    examples = [
        replace(example, captions=select_poems(example.captions, bool(stanzas)))
        for example in training_data.examples
    ]
    if not stanzas:
        return [example for example in examples if example.captions]
    embedding_store = inputs.load_embedding_store(training_data.recipe.matching_model)
    pseudo_labeled_examples = assign_pseudo_captions(
        examples, stanzas, embedding_store, _STANZAS_PER_IMAGE, _SINKHORN_BALANCE
    )
    return [
        example if example.captions else pseudo_labeled
        for example, pseudo_labeled in zip(examples, pseudo_labeled_examples, strict=True)
    ]


def create_style_class_samplers(
    training_data: TrainingData[PoemRecipe], paired_data: TrainingData[PoemRecipe]
) -> list[Callable[[int], TokenSequences]]:
    """Return samplers of the style critic's classes poetic, disordered and paragraphic.

    These are real poems, random lines from all poems, and prose that is wrapped to a poem's line lengths.
    """
    poems = [poetry.split_poem_lines(text) for example in paired_data.examples for text in example.captions]
    prose = []
    if training_data.auxiliary_inputs.unpaired_texts:
        captions = [caption for example in training_data.examples for caption in example.captions]
        prose = [caption for caption in captions if not select_poems([caption], has_unpaired_poems=True)]
    sample_prose = adversarial.create_random_sampler(prose)
    sample_poems = adversarial.create_random_sampler(poems)
    sample_lines = adversarial.create_random_sampler(list(chain.from_iterable(poems)))

    def sample_poetic(count: int) -> TokenSequences:
        return [training_data.encode_target("\n".join(poem)) for poem in sample_poems(count)]

    def sample_disordered(count: int) -> TokenSequences:
        texts = ["\n".join(sample_lines(len(poem))) for poem in sample_poems(count)]
        return [training_data.encode_target(text) for text in texts]

    def sample_paragraphic(count: int) -> TokenSequences:
        sequences = []
        for poem in sample_poems(count):
            text = poetry.wrap_to_line_lengths(" ".join(sample_prose(len(poem))), poem)
            # If there is no prose, the poem without its line breaks substitutes for it.
            sequences.append(training_data.encode_target(text or " ".join(poem)))
        return sequences

    return [sample_poetic, sample_disordered, sample_paragraphic]


def _build_pretraining_stages(model: PoemGenerator, paired_data: TrainingData[PoemRecipe]) -> list[Stage]:
    """Return the embedding stage and the cross-entropy stage. `epochs=0` skips both."""
    recipe = paired_data.recipe
    if not recipe.epochs:
        return []

    def compute_ranking_loss(batch: Batch) -> StepMetrics:
        cosines = model.compute_score_matrix(batch.features, batch.texts)
        return {"loss": compute_hinge_ranking_loss(cosines, batch.image_indices, _RANKING_MARGIN)}

    stages: list[Stage] = []
    if recipe.embedding_epochs:
        embedding_stage = OptimizationStage(
            "embedding",
            compute_ranking_loss,
            [parameter for module in model.get_pretrained_modules() for parameter in module.parameters()],
            paired_data.replace_recipe_fields(epochs=recipe.embedding_epochs),
            is_pretraining=True,
        )
        stages.append(embedding_stage)
    likelihood_stage = OptimizationStage(
        "likelihood",
        partial(compute_likelihood_loss, model, paired_data),
        model.get_decoder_parameters(),
        paired_data,
        is_pretraining=True,
    )
    return [*stages, likelihood_stage]


def build_stages(model: PoemGenerator, training_data: TrainingData[PoemRecipe]) -> list[Stage]:
    recipe = training_data.recipe
    paired_data = replace(training_data, examples=pair_images_with_poems(training_data))
    vocab_size = len(model.vocabulary)
    pair_critic = ImageTextDiscriminator(model.feature_dim, vocab_size, model.config.hidden_size)
    style_critic = LSTMDiscriminator(vocab_size, model.config.hidden_size, class_count=4)

    def normalize_pooled_features(features: Tensor) -> Tensor:
        return model.normalize_features(features[:, :1]).pooled

    critic_rewards = {
        "pair": adversarial.create_pair_discriminator_reward(pair_critic, normalize_pooled_features),
        "style": adversarial.create_discriminator_reward(style_critic),
    }
    reward_function = create_composite_reward(recipe.reward, training_data, critic_rewards)
    reward_names = get_reward_names(parse_reward_terms(recipe.reward, _CRITIC_NAMES))

    # The critics are not submodules of the model, so `auxiliary_modules` adds them to checkpoints.
    critic_phases = []
    if "pair" in reward_names:
        phase = adversarial.build_pair_critic_phase(
            pair_critic, normalize_pooled_features, model, paired_data
        )
        critic_phases.append(replace(phase, auxiliary_modules=pair_critic))
    if "style" in reward_names:
        class_samplers = create_style_class_samplers(training_data, paired_data)
        phase = adversarial.build_sentence_critic_phase(
            "style critic", style_critic, class_samplers, model, training_data
        )
        critic_phases.append(replace(phase, auxiliary_modules=style_critic))

    def compute_generator_loss(batch: Batch) -> StepMetrics:
        return compute_policy_gradient_loss(
            model.eval(), batch, reward_function, compute_leave_one_out_baseline, recipe.num_samples
        )

    return [
        *model.build_word_prior_stages(),
        *_build_pretraining_stages(model, paired_data),
        *adversarial.build_adversarial_stages(compute_generator_loss, critic_phases, model, training_data),
    ]


def create_validation_metric(
    model: PoemGenerator, training_data: TrainingData[PoemRecipe]
) -> ReferenceFreeMetric:
    """Return the mean cosine of each poem with its image in the joint embedding, which no reward uses."""

    @torch.no_grad()
    def compute_relevance(examples: Sequence[Example], texts: Sequence[str]) -> float:
        cosines = model.compute_score_matrix(training_data.read_features(examples), texts)
        return float(cosines.diagonal().mean())

    return ReferenceFreeMetric("relevance", compute_relevance)


METHOD = MethodSpec(
    PoemGenerator,
    PoemRecipe(critic_epochs=1, reward_epochs=1, min_steps=150, max_validation_images=250, max_tokens=60),
    build_stages,
    caption_requirement="optional",
    accepted_inputs=("verse",),
    validate_inputs=validate_inputs,
    create_validation_metric=create_validation_metric,
)
