"""Rerank a model's n-best captions with an image-text scorer."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from cutline.decoding.hypothesis import Hypothesis
from cutline.decoding.nbest import rerank_by_score
from cutline.decoding.options import Options
from cutline.encoders.encoder import combine_encoders, select_member_features
from cutline.errors import CutlineError
from cutline.models.capabilities import NO_LENGTH_PENALTY, NO_MBR
from cutline.models.caption_model import CaptionModel, DenseCaptionModel
from cutline.models.likelihood_scorer import LikelihoodScorer
from cutline.retrieval.scorer import ImageTextScorer

_DEFAULT_CANDIDATE_COUNT = 10


class RerankedModel(CaptionModel):
    """Generates a full beam of candidates with `model`, and ranks them with `scorer`."""

    def __init__(self, model: CaptionModel, scorer: ImageTextScorer) -> None:
        if isinstance(model, DenseCaptionModel):
            raise CutlineError("`rerank` is not supported: this model proposes its own regions.")
        if "rerank" in model.unsupported_options:
            raise CutlineError(f"`rerank` is not supported: {model.unsupported_options['rerank']}.")
        if isinstance(scorer, LikelihoodScorer):
            raise CutlineError(
                "`rerank` cannot be a captioning model: its likelihood favors the most generic caption. "
                "Use siglip or an image-text matching model, or load both captioners as an ensemble."
            )
        self.model = model
        self._scorer = scorer
        self.encoder = combine_encoders([model.encoder, scorer.encoder])
        self.device_config = model.device_config
        self.tokenizer = model.tokenizer
        self.styles = model.styles
        self.styles_in_second_pass = model.styles_in_second_pass
        self.unsupported_options = {**model.unsupported_options, **NO_MBR, **NO_LENGTH_PENALTY}
        self.unsupported_options.pop("beam", None)  # With any model, it sets the number of candidates.

    def generate(
        self, features: Tensor, options: Options, sampling_keys: Sequence[int] | None = None
    ) -> list[list[Hypothesis]]:
        model_features = select_member_features(self.model.encoder, self.encoder, features)
        scorer_features = select_member_features(self._scorer.encoder, self.encoder, features)
        if options.is_sampling:
            candidate_count = max(options.n, _DEFAULT_CANDIDATE_COUNT)
        else:
            candidate_count = options.beam_size
        candidate_options = replace(options.with_n(candidate_count), best=False)
        results = self.model.generate(model_features, candidate_options, sampling_keys)
        return [
            self._rerank_candidates(candidates, image_features[None], options)
            for candidates, image_features in zip(results, scorer_features, strict=True)
        ]

    def _rerank_candidates(
        self, candidates: list[Hypothesis], features: Tensor, options: Options
    ) -> list[Hypothesis]:
        if not candidates:
            return []
        texts = [self.format_caption(candidate, options) for candidate in candidates]
        scores = self._scorer.compute_score_matrix(features, texts)[0].tolist()
        return rerank_by_score(candidates, scores, options)

    def get_default_options(self, detail: bool = False) -> Options:
        options = self.model.get_default_options(detail)
        return replace(options, beam=max(options.beam, _DEFAULT_CANDIDATE_COUNT))

    def encode_caption(self, caption: str) -> list[int]:
        return self.model.encode_caption(caption)

    def format_caption(self, hypothesis: Hypothesis, options: Options) -> str:
        return self.model.format_caption(hypothesis, options)

    @property
    def max_decoder_rows(self) -> int:
        return self.model.max_decoder_rows
