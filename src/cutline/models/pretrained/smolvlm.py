"""The pretrained default model: SmolVLM (Marafioti et al., 2025), with each image encoded as one tile.

The chat template is:

<|im_start|>User: [image features] prompt <end_of_utterance> Assistant: caption <end_of_utterance>
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from cutline.decoding.decoder import DecoderOutput
from cutline.decoding.hypothesis import Hypothesis, HypothesisStatus
from cutline.decoding.options import MAX_WORDS, Options
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.models.caption_model import AutoregressiveModel
from cutline.models.pretrained.builder_selection import MODELING_MODULE, create_image_encoder, select_builder
from cutline.models.pretrained.soft_prompt import load_soft_prompt
from cutline.models.pretrained.style_continuation import append_style_continuations
from cutline.runtime.device import DeviceConfig
from cutline.runtime.sessions import InferenceSession, SessionFactory, load_session_factories
from cutline.storage.hub import read_json_config
from cutline.storage.model_directory import read_config
from cutline.text.sentences import format_sentence
from cutline.text.subwords import SubwordTokenizer
from cutline.text.vocabulary import Vocabulary, normalize_caption

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LANGUAGE_MODULE_NAMES = ("language", "head")
"""The modules of `modeling.build_modules` that the decoder runs."""

BUNDLED_STYLE_ADAPTERS_DIRECTORY = Path(__file__).with_name("style_adapters")

# Tuned on training images with benchmarks/caption_settings.py.
BRIEF_OPTIONS = Options(
    prompt="Provide a one-sentence caption for the provided image.",
    # With a text prompt and no forced prefix, the model begins with "In this image I can see".
    opening=("A", "An", "Two", "Three", "Four", "Several"),
    beam=3,
    sentences=1,
    max_length=40,
    no_repeat=3,
)
DETAILED_OPTIONS = replace(
    BRIEF_OPTIONS,
    prompt="Write a detailed caption for this image.",
    beam=1,
    sentences=3,
    min_length=22,
    max_length=100,
    no_repeat=4,
)


@dataclass(frozen=True)
class SmolVLMState:
    session: InferenceSession
    """The language model's session, which holds the KV cache."""
    beam_indices: Tensor
    """(batch,): for each row of the next step, the row of the KV cache that it continues."""

    def select_rows(self, rows: Tensor) -> "SmolVLMState":
        return replace(self, beam_indices=self.beam_indices[rows])


class StyleAdapterSet(NamedTuple):
    """The LoRA adapters of a model's styles."""

    styles: Sequence[str]
    builder_name: str
    """The function in `modeling.py` that builds a language model for each style."""
    directory: Path
    """The directory that is passed to that function."""


class SmolVLM(AutoregressiveModel[SmolVLMState]):
    encoder: PretrainedImageEncoder
    supports_multi_token_steps = True
    styles_in_second_pass = True

    def __init__(
        self,
        encoder: PretrainedImageEncoder,
        device_config: DeviceConfig,
        session_factories: Mapping[str, SessionFactory],
        tuning_vocabulary: Vocabulary | None = None,
        style_adapters: StyleAdapterSet | None = None,
        soft_prompt: Tensor | None = None,
    ) -> None:
        """Assemble the model from loaded modules. `from_directory` loads them.

        Args:
            encoder: The vision tower and connector.
            device_config: The device and precision of the language model.
            session_factories: A factory for each of `LANGUAGE_MODULE_NAMES`.
            tuning_vocabulary: For a fine-tuned model, the vocabulary of its training captions. It gives the
                default `max_length` and the end punctuation.
            style_adapters: The styles that `Options.style` may name.
            soft_prompt: Embeddings (prompt_length, hidden) that replace all tokens between the image
                features and `decoder_start_token_id`, if `Options.prompt` is the default.
        """
        self.encoder = encoder
        self.device_config = device_config
        self.tokenizer: SubwordTokenizer = SubwordTokenizer(
            encoder.directory / "tokenizer.json", "<end_of_utterance>"
        )
        self.soft_prompt = soft_prompt
        self.styles = style_adapters.styles if style_adapters else ()
        self._session_factories = session_factories
        self._style_adapters = style_adapters
        self._style_models: dict[str, SmolVLM] = {}
        text_config = read_json_config(encoder.directory / "config.json")["text_config"]
        self._hidden_size: int = text_config["hidden_size"]

        if tuning_vocabulary:
            # A fine-tuned model has learned how captions begin and end: no `opening`, no `sentences` limit.
            max_length = min(MAX_WORDS, max(BRIEF_OPTIONS.max_length, tuning_vocabulary.max_caption_words))
            self._brief_options = Options(
                prompt=BRIEF_OPTIONS.prompt, beam=BRIEF_OPTIONS.beam, max_length=max_length, no_repeat=4
            )
            self._end_punctuation = tuning_vocabulary.end_punctuation
        else:
            self._brief_options = BRIEF_OPTIONS
            self._end_punctuation = "."

        self._image_boundary_token_id = self.tokenizer.get_token_id("<fake_token_around_image>")
        self.image_prefix_ids = [
            self.tokenizer.get_token_id("<|im_start|>"),
            *self.tokenizer.encode_verbatim("User:"),
            self._image_boundary_token_id,
            self.tokenizer.get_token_id("<global-img>"),
        ]
        # The last token of the chat template is left out of the prefill: it is the first step's input.
        suffix_ids = [self.tokenizer.eos_token_id, *self.tokenizer.encode_verbatim("\nAssistant:")]
        self._prompt_suffix_ids = suffix_ids[:-1]
        self.decoder_start_token_id = suffix_ids[-1]

    @classmethod
    def from_directory(
        cls, model_directory: Path, device_config: DeviceConfig, style_adapters: StyleAdapterSet | None = None
    ) -> "SmolVLM":
        encoder = create_image_encoder(model_directory, device_config)
        # PyTorch reads the whole checkpoint to build any module, so the encoder shares this load.
        # OpenVINO has a file for each network, and the encoder loads its own on first use.
        module_names = (
            LANGUAGE_MODULE_NAMES if device_config.use_openvino else ("vision", *LANGUAGE_MODULE_NAMES)
        )
        session_factories = load_session_factories(
            select_builder(device_config), model_directory, device_config, *module_names
        )
        encoder.session_factory = session_factories.get("vision")
        soft_prompt = load_soft_prompt(model_directory)
        # The bundled styles were trained on the same base model as the soft prompt.
        if soft_prompt is not None and not style_adapters:
            style_adapters = StyleAdapterSet(
                read_config(BUNDLED_STYLE_ADAPTERS_DIRECTORY).model_config["styles"],
                "build_bundled_style_modules",
                model_directory,
            )
        return cls(
            encoder, device_config, session_factories, style_adapters=style_adapters, soft_prompt=soft_prompt
        )

    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        """Generate unstyled captions. With `options.style`, continue each in a second pass."""
        hypotheses = super().generate(features, replace(options, style=""), sampling_keys)
        if options.style:
            append_style_continuations(
                hypotheses,
                options,
                sampling_keys or range(len(hypotheses)),
                BRIEF_OPTIONS.prompt,
                partial(self._generate_with_style, options.style),
            )
        return hypotheses

    def _generate_with_style(
        self, style: str, options: Options, sampling_keys: Sequence[int]
    ) -> list[list[Hypothesis]]:
        features = self.create_empty_features(len(sampling_keys))
        return self._get_style_model(style).generate(features, options, sampling_keys)

    def create_empty_features(self, batch_size: int) -> Tensor:
        """Return features of shape (batch, 0, hidden), for a forward pass without an image."""
        return torch.zeros(batch_size, 0, self._hidden_size)

    def _get_style_model(self, style: str) -> "SmolVLM":
        """Return this model with the adapter of `style` merged in. It is loaded on first use."""
        adapters = self._style_adapters
        if adapters and style not in self._style_models:
            module_name = f"style{adapters.styles.index(style)}"
            builder = f"{MODELING_MODULE}:{adapters.builder_name}"
            style_factories = load_session_factories(
                builder, adapters.directory, self.device_config, module_name
            )
            session_factories = {**self._session_factories, "language": style_factories[module_name]}
            self._style_models[style] = SmolVLM(self.encoder, self.device_config, session_factories)
        return self._style_models[style]

    def get_default_options(self, detail: bool = False) -> Options:
        return DETAILED_OPTIONS if detail else self._brief_options

    def encode_caption(self, caption: str) -> list[int]:
        sentence = format_sentence(
            normalize_caption(caption), capitalize=True, end_punctuation=self._end_punctuation
        )
        return self.tokenizer.encode(sentence)

    def format_caption(self, hypothesis: Hypothesis, options: Options) -> str:
        end_punctuation = "" if hypothesis.status is HypothesisStatus.TRUNCATED else self._end_punctuation
        return format_sentence(
            hypothesis.text, capitalize=not options.opening, end_punctuation=end_punctuation
        )

    def init_state(self, features: Tensor, options: Options) -> SmolVLMState:
        """Prefill the KV cache with the image prefix, `features` (batch, patches, hidden) and the prompt."""
        batch_size = len(features)
        embeddings = features.float()
        prompt_ids = self.encode_prompt(options.prompt)
        # The default prompt's text only selects the soft prompt, which replaces all of `prompt_ids`.
        is_default_prompt = options.prompt == BRIEF_OPTIONS.prompt and not options.literal_prompt
        if self.soft_prompt is not None and is_default_prompt:
            soft_prompt = self.soft_prompt.to(embeddings.device).expand(batch_size, -1, -1)
            embeddings = torch.cat([embeddings, soft_prompt], dim=1)
            prompt_ids = []
        # The five prefix tokens are recomputed for each image. Caching them costs more than it saves:
        # OpenVINO's fast multi-token attention needs an empty KV cache.
        prefix_ids = torch.tensor([self.image_prefix_ids] * batch_size, dtype=torch.long)
        suffix_ids = torch.tensor([prompt_ids] * batch_size, dtype=torch.long)
        beam_indices = _create_identity_indices(batch_size)
        session = self._session_factories["language"]()
        session(prefix_ids, embeddings, suffix_ids, beam_indices)
        return SmolVLMState(session, beam_indices)

    def encode_prompt(self, prompt: str) -> list[int]:
        """Return the token ids between the image features and `decoder_start_token_id`."""
        return [
            self._image_boundary_token_id,
            *self.tokenizer.encode_verbatim(prompt),
            *self._prompt_suffix_ids,
        ]

    def decode_step(self, token_ids: Tensor, state: SmolVLMState) -> DecoderOutput[SmolVLMState]:
        batch_size = len(token_ids)
        empty_prefix_ids = token_ids[:, :0]
        input_ids = token_ids.clamp(min=0)  # `PAD_TOKEN_ID` is negative, and has no embedding.
        hidden = state.session(
            empty_prefix_ids, self.create_empty_features(batch_size), input_ids, state.beam_indices
        )
        return DecoderOutput(hidden, SmolVLMState(state.session, _create_identity_indices(batch_size)))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        head_session = self._session_factories["head"]()
        return head_session(hidden)


def _create_identity_indices(row_count: int) -> Tensor:
    return torch.arange(row_count, dtype=torch.int32)
