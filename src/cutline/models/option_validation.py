"""Resolve a user's options for a model, and reject any option that would have no effect."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cutline.decoding.constraints import get_allowed_prefixes
from cutline.decoding.lexical_constraints import LexicalConstraints
from cutline.decoding.limits import MAX_ROWS, MAX_SEARCH_WORDS
from cutline.decoding.options import OPTION_SPECS, Options
from cutline.errors import CutlineError
from cutline.models.caption_model import CaptionModel


def resolve_options(model: CaptionModel, detail: bool, overrides: Mapping[str, Any]) -> Options:
    """Return the model's defaults with `overrides` applied, or raise `CutlineError`. None means not set."""
    if detail is not None:
        OPTION_SPECS["detail"].check_value(detail)
    defaults = model.get_default_options(detail)
    options = defaults.apply_overrides(**overrides)
    explicit_names = {name for name, value in overrides.items() if value is not None}
    if "prompt" in explicit_names and options.prompt and options.prompt == model.get_default_options().prompt:
        options = replace(options, literal_prompt=True)

    # A value equal to the default changes nothing, so it is never rejected as unsupported.
    changed_names = {name for name in explicit_names if getattr(options, name) != getattr(defaults, name)}
    _check_model_support(model, defaults, options, changed_names)
    _check_combinations(model, options, explicit_names)
    options = _limit_search_size(model, options, can_reduce_beam="beam" not in explicit_names)
    _check_vocabulary(model, options)
    return options


def _check_vocabulary(model: CaptionModel, options: Options) -> None:
    """Raise `CutlineError` if `opening` or `keyword` has a word that is not in the model's vocabulary."""
    for prefix in get_allowed_prefixes(options):
        model.tokenizer.encode(prefix)
    LexicalConstraints(model.tokenizer, options)  # The constructor encodes each keyword, and so validates it.


def _check_model_support(
    model: CaptionModel, defaults: Options, options: Options, changed_names: set[str]
) -> None:
    if options.prompt and not defaults.prompt:
        raise CutlineError("`prompt` is for the pretrained model. This model has no text input.")
    if options.lookahead and not defaults.lookahead:
        raise CutlineError("`lookahead` is for a model with a critic: actor-critic or show-adapt-tell.")
    if options.emphasis and not defaults.emphasis:
        raise CutlineError(
            "`emphasis` is for poem, and for the styles of stylenet, semstyle and style-factual."
        )
    if options.style and options.style not in model.styles:
        hint = f"Its styles are {', '.join(model.styles)}." if model.styles else "It has no styles."
        raise CutlineError(f"this model has no style {options.style!r}. {hint}")

    requested_names = set(changed_names)
    if not options.is_sampling:
        requested_names -= {"temperature", "top_k", "top_p"}
    can_widen_beam = "beam" not in changed_names and "beam" not in model.unsupported_options
    if can_widen_beam and options.beam > defaults.beam:
        requested_names.discard("best")  # A model with its own ranking still gets the wider beam.
    unsupported_names = requested_names.intersection(model.unsupported_options)
    if unsupported_names:
        name = min(unsupported_names)
        raise CutlineError(
            f"`{name}={getattr(options, name)!r}` is not supported: {model.unsupported_options[name]}."
        )


def _check_combinations(model: CaptionModel, options: Options, explicit_names: set[str]) -> None:
    """Reject an option that the model supports, but that the other options leave without effect."""
    for name in ("lookahead", "emphasis"):
        if name in explicit_names and getattr(options, name) and options.is_sampling:
            raise CutlineError(
                f"`{name}` applies to beam search, not to sampling (`temperature`, `top_k`, `top_p`)"
            )
    uses_emphasis = bool(options.emphasis and (options.style or not model.styles))
    if "emphasis" in explicit_names and options.emphasis and not uses_emphasis:
        raise CutlineError(f"`emphasis` needs a style with this model: {', '.join(model.styles)}")
    if "lookahead" in explicit_names and options.lookahead and uses_emphasis:
        raise CutlineError(
            f"`lookahead` cannot be combined with `emphasis={options.emphasis}`: set `emphasis=0`"
        )
    if options.best and options.beam_size == 1:
        raise CutlineError("`best` selects among several candidates, so `beam` or `n` must be above 1")
    if options.paragraph and options.n > 1:
        raise CutlineError(f"`paragraph` gives one caption, so `n` must be 1, not {options.n}")
    if options.keywords and "n" in explicit_names and options.n == 1:
        raise CutlineError(
            "`keywords` gives a caption for each of several keywords: omit `n`, or set it above 1"
        )


def _limit_search_size(model: CaptionModel, options: Options, can_reduce_beam: bool) -> Options:
    """Return `options` with a default beam reduced to fit the memory limits. Raise if they are exceeded."""
    keyword_count = len(options.keyword) + bool(options.keywords)
    if options.regions or options.paragraph:  # Each region is captioned with its class name as a keyword.
        keyword_count = max(keyword_count, 1)
    rows_per_beam_slot = 2**keyword_count
    defaults = model.get_default_options()
    is_pretrained_model = bool(defaults.prompt)  # No other model has a text input.
    if is_pretrained_model:  # Its KV cache is large, and grows with `max_length`.
        max_rows = min(MAX_ROWS, MAX_SEARCH_WORDS // options.max_length)
    else:  # Some methods rerank the candidates of their default beam, so a smaller one would lose captions.
        max_rows = max(MAX_ROWS, defaults.beam * rows_per_beam_slot)
    if can_reduce_beam:
        options = replace(options, beam=min(options.beam, max(1, max_rows // rows_per_beam_slot)))

    # With `keywords`, `n` counts separate searches.
    beam_size = options.beam if options.keywords else options.beam_size
    row_count = beam_size * rows_per_beam_slot
    if row_count > max_rows:
        condition = f" with `max_length={options.max_length}`" if max_rows < MAX_ROWS else ""
        raise CutlineError(
            f"`beam` or `n` ({beam_size}), doubled for each keyword ({keyword_count}), "
            f"gives {row_count} hypotheses. The limit is {max_rows}{condition}."
        )
    return options
