"""The generation options. Each is declared once, as a field of `Options`, with its type, range and help.

The validation, the command-line flags and the HTTP schema are derived from `OPTION_SPECS`. `cutline --help`
imports this module, so it must not import torch.
"""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, get_args, get_origin

from cutline.decoding.limits import MAX_CHARACTERS
from cutline.decoding.limits import MAX_WORDS as MAX_WORDS
from cutline.errors import CutlineError
from cutline.text.sentences import has_words

KEYWORD_BEAM_SIZE = 3
MBR_BEAM_SIZE = 8
MBR_SAMPLE_COUNT = 16
PIPELINE_OPTIONS = ("keywords", "box", "regions", "paragraph")
"""Each selects a pipeline, so at most one may be set."""

_SAMPLING_DESCRIPTION = "sampling (`temperature`, `top_k`, `top_p`)"
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")

# `Options.serialize` always writes this many fields, and later ones only if they differ from their defaults.
_ALWAYS_SERIALIZED_FIELD_COUNT = 25
_SERIALIZED_NAMES = {"per_image_options": "each"}


@dataclass(frozen=True)
class OptionSpec:
    """What the Python API, the command line and the HTTP server need to know about one option."""

    name: str
    value_type: type
    """bool, int, float or str. For a list, the type of its items."""
    help: str
    is_list: bool = False
    minimum: float = -math.inf
    maximum: float = math.inf
    max_items: float = math.inf
    max_characters: int | None = None
    """The limit for a string, or for each string of a list."""
    choices: tuple[str, ...] = ()
    """The values that a string may have, besides "" for not set."""
    metavar: str | None = None
    """The placeholder for the value in `--help`."""
    error_hint: str = ""
    """A sentence that is appended to the error for a value outside `choices`."""

    def check_value(self, value: Any) -> None:
        """Raise `CutlineError` if `value` has the wrong type or is out of range, except for `max_items`."""
        if self.value_type is bool:
            if value not in (True, False):
                raise CutlineError(f"`{self.name}` must be True or False, not {value!r}")
        elif self.choices:
            if value not in ("", *self.choices):
                message = f"`{self.name}` must be {' or '.join(self.choices)}, not {value!r}."
                raise CutlineError(f"{message} {self.error_hint}".rstrip())
        elif self.max_characters is not None:
            for text in value if self.is_list else [value]:
                self._check_text(text, self.max_characters)
        elif self.value_type in (int, float) and not self.is_list and value is not None:
            self._check_number(value)

    def _check_text(self, text: object, max_characters: int) -> None:
        if not isinstance(text, str) or len(text) > max_characters or _SURROGATE_PATTERN.search(text):
            raise CutlineError(f"`{self.name}` must be UTF-8 text of at most {max_characters} characters")

    def _check_number(self, value: Any) -> None:
        is_integer = self.value_type is int
        has_valid_type = isinstance(value, Integral if is_integer else Real)
        if has_valid_type and self.minimum <= value <= self.maximum:
            return
        expected = "an integer" if is_integer else "a number"
        if self.maximum < math.inf:
            expected += f" from {self.minimum} to {self.maximum}"
        elif self.minimum > -math.inf:
            expected += f" of at least {self.minimum}"
        raise CutlineError(f"`{self.name}` must be {expected}, not {value!r}")


def _declare_option(default: object, help_text: str, **attributes: Any) -> Any:
    """Return the dataclass field of a public option. `attributes` are fields of `OptionSpec`."""
    return field(default=default, metadata={"help": help_text, **attributes})


@dataclass(frozen=True)
class Options:
    """The generation options. Each model has its own defaults, which `Captioner.resolve_options` returns."""

    # The order is part of the text of `serialize`: add a new field at the end.
    prompt: str = _declare_option(
        "", "Text prompt for the pretrained model, instead of its default.", max_characters=MAX_CHARACTERS
    )
    # `beam` and `n` are limited together with the keywords, by `MAX_ROWS`.
    beam: int = _declare_option(
        1, "Beam size. 1 is greedy search. Each model has its own default.", minimum=1
    )
    n: int = _declare_option(1, "Return up to this many distinct captions, best first.", minimum=1)
    best: bool = _declare_option(
        False, "Use a wider beam, and select the caption most similar to samples from the model (MBR)."
    )
    length_penalty: float = _declare_option(
        1.0, "Exponent of the length in the score. Higher favors longer captions.", minimum=-10, maximum=10
    )
    min_score: float | None = _declare_option(None, "Drop captions whose score is below this.")
    lookahead: float = _declare_option(
        0.0, "Weight of the model's critic in beam search. 0 disables it.", minimum=0, maximum=0.99
    )

    temperature: float | None = _declare_option(
        None, "Sample with this temperature. 0 disables sampling.", minimum=0, maximum=100
    )
    top_k: int | None = _declare_option(None, "Sample from this many most probable tokens.", minimum=1)
    top_p: float | None = _declare_option(
        None, "Sample from the most probable tokens with this cumulative probability.", minimum=0, maximum=1
    )
    seed: int | None = _declare_option(None, "Random seed, for reproducible sampling.", minimum=0)

    min_length: int = _declare_option(
        1, "Minimum caption length in words.", minimum=1, maximum=MAX_WORDS, metavar="WORDS"
    )
    max_length: int = _declare_option(
        40, "Maximum caption length in words.", minimum=1, maximum=MAX_WORDS, metavar="WORDS"
    )
    sentences: int = _declare_option(
        0, "Stop after this many sentences. 0 means no limit.", minimum=0, maximum=100
    )
    no_repeat: int = _declare_option(
        0,
        "Block repeated n-grams of this many words. 0 allows them.",
        minimum=0,
        maximum=100,
        metavar="WORDS",
    )
    ban: Sequence[str] = _declare_option(
        (),
        "Words or phrases that must not occur.",
        max_items=500,
        max_characters=MAX_CHARACTERS,
        metavar="WORD",
    )
    opening: Sequence[str] = _declare_option(
        (),
        "Forced prefix of the caption. Given several, the search selects one.",
        max_items=100,
        max_characters=MAX_CHARACTERS,
    )

    keyword: Sequence[str] = _declare_option(
        (),
        "Words or phrases that must occur. dog|puppy accepts either.",
        max_items=5,
        max_characters=MAX_CHARACTERS,
        metavar="WORD",
    )
    keywords: str = _declare_option(
        "",
        "Generate one caption per keyword: detected in the image (auto), or from the file's tags (xmp).",
        choices=("auto", "xmp"),
        error_hint="To require a word, use `keyword`.",
    )
    style: str = _declare_option("", "One of the model's styles, such as funny or romantic.", metavar="NAME")
    emphasis: float = _declare_option(
        0.0,
        "Maximum log-probability bonus for a trained style, or for a poem's subject words.",
        minimum=0,
        maximum=100,
    )
    box: Sequence[float] = _declare_option(
        (), "Caption this region of the image: left, top, width and height in pixels.", metavar="X,Y,W,H"
    )
    regions: int = _declare_option(
        0, "Also caption up to this many objects, each with its box.", minimum=0, maximum=100, metavar="N"
    )
    paragraph: bool = _declare_option(False, "Add a sentence for each main object.")

    per_image_options: tuple["Options", ...] = ()
    """Internal: the options of each image in a batch, if their constraints differ."""
    literal_prompt: bool = field(default=False, repr=False)
    """Internal: the user passed the text of the default prompt, so the soft prompt must not replace it."""

    def __post_init__(self) -> None:
        for name in ("ban", "opening"):
            object.__setattr__(self, name, tuple(sorted(_normalize_phrases(name, getattr(self, name)))))
        object.__setattr__(self, "keyword", _normalize_phrases("keyword", self.keyword))
        object.__setattr__(self, "box", _parse_box(self.box))
        for spec in _FIELD_SPECS.values():
            spec.check_value(getattr(self, spec.name))
        if self.min_length > self.max_length:
            raise CutlineError(
                f"`min_length={self.min_length}` must not exceed `max_length={self.max_length}`"
            )
        self._check_keywords()
        pipeline_names = [name for name in PIPELINE_OPTIONS if getattr(self, name)]
        if len(pipeline_names) > 1:
            raise CutlineError(f"`{pipeline_names[0]}` cannot be combined with `{pipeline_names[1]}`")

    def _check_keywords(self) -> None:
        keyword_count = len(self.keyword) + bool(self.keywords)
        max_count = _FIELD_SPECS["keyword"].max_items
        if keyword_count > max_count:
            raise CutlineError(f"a caption can have at most {max_count} keywords, not {keyword_count}")
        for keyword, group in zip(self.keyword, self.keyword_groups, strict=True):
            if not all(map(has_words, group)):
                raise CutlineError(f"`keyword={keyword!r}` must have a word in each alternative")
        if keyword_count and self.is_sampling:
            raise CutlineError(f"keywords need beam search, not {_SAMPLING_DESCRIPTION}")

    def serialize(self) -> str:
        """Return the text that journals and `bulk` output store as the resume key.

        It is a stored format: it must not change for options that earlier versions could express.
        """
        items = []
        for index, option_field in enumerate(fields(self)):
            value = getattr(self, option_field.name)
            if index < _ALWAYS_SERIALIZED_FIELD_COUNT or value != option_field.default:
                key = _SERIALIZED_NAMES.get(option_field.name, option_field.name)
                items.append(f"{key}={value!r}")
        return f"Options({', '.join(items)})"

    def __repr__(self) -> str:
        return self.serialize()

    @property
    def keyword_groups(self) -> list[list[str]]:
        """The alternatives of each phrase in `keyword`."""
        return [[phrase.strip() for phrase in keyword.split("|")] for keyword in self.keyword]

    @property
    def is_sampling(self) -> bool:
        """Whether `temperature`, `top_k` or `top_p` is set, and `temperature` is not 0."""
        return self.temperature != 0 and (self.temperature, self.top_k, self.top_p) != (None, None, None)

    @property
    def beam_size(self) -> int:
        """The number of active hypotheses per image, without keywords."""
        return self.n if self.is_sampling else max(self.beam, self.n)

    @property
    def rows_per_image(self) -> int:
        """The decoder rows per image: `beam_size` doubled per keyword, or the samples of `best` if more."""
        keyword_count = max(len(options.keyword) for options in (self, *self.per_image_options))
        row_count = self.beam_size << keyword_count
        return max(row_count, MBR_SAMPLE_COUNT) if self.best else row_count

    def get_row_options(self, row: int) -> "Options":
        """Return the options of one image in a batch.

        Args:
            row: The index of the image.
        """
        return self.per_image_options[row] if self.per_image_options else self

    def with_n(self, n: int) -> "Options":
        """Return a copy with `n` replaced, in `per_image_options` too.

        Args:
            n: The number of captions per image.
        """
        row_options = tuple(options.with_n(n) for options in self.per_image_options)
        return replace(self, n=n, per_image_options=row_options)

    def create_mbr_sampling_options(self) -> "Options":
        """Return the options for the samples that `best` compares captions with. The seed is fixed."""
        return replace(
            self,
            n=MBR_SAMPLE_COUNT,
            temperature=0.7,
            top_k=None,
            top_p=None,
            seed=0,
            keyword=(),
            keywords="",
            per_image_options=tuple(
                options.create_mbr_sampling_options() for options in self.per_image_options
            ),
        )

    def apply_overrides(self, **overrides: Any) -> "Options":
        """Return a copy with `overrides` applied, and with the defaults that depend on them adjusted.

        Args:
            **overrides: Values by option name. None leaves an option unchanged.
        """
        unknown_names = overrides.keys() - _FIELD_SPECS.keys()
        if unknown_names:
            raise CutlineError(
                f"unknown option {min(unknown_names)!r}; the options are {', '.join(_FIELD_SPECS)}"
            )
        overrides = {name: value for name, value in overrides.items() if value is not None}
        self._add_dependent_defaults(overrides)
        options = replace(self, **overrides)
        # This is not in `__post_init__`, because a style adds its own bans to the user's.
        for spec in _FIELD_SPECS.values():
            item_count = len(getattr(options, spec.name)) if spec.is_list else 0
            if item_count > spec.max_items:
                raise CutlineError(f"`{spec.name}` takes at most {spec.max_items} phrases, not {item_count}")
        if options.is_sampling and overrides.get("beam", 1) > 1:
            raise CutlineError(f"`beam` above 1 cannot be combined with {_SAMPLING_DESCRIPTION}")
        return options

    def _add_dependent_defaults(self, overrides: dict[str, Any]) -> None:
        """Add to `overrides`, in place, the options that the user did not set and that must follow them."""
        if "prompt" in overrides:  # The default openings were tuned for the default prompt.
            overrides.setdefault("opening", ())
        max_length = overrides.get("max_length")
        if isinstance(max_length, int):
            overrides.setdefault("min_length", max(1, min(self.min_length, max_length)))
        min_length = overrides.get("min_length")
        if isinstance(min_length, int) and min_length > self.max_length // 2:
            overrides.setdefault("max_length", min(min_length + self.max_length, MAX_WORDS))
        if overrides.get("best"):
            overrides.setdefault("beam", max(self.beam, MBR_BEAM_SIZE))
        # Greedy search would put a keyword at the start or the end of the caption.
        if overrides.get("keyword") or overrides.get("keywords"):
            overrides.setdefault("beam", max(self.beam, KEYWORD_BEAM_SIZE))
        # The requested pipeline replaces a dense model's default of `regions`.
        if any(overrides.get(name) for name in PIPELINE_OPTIONS):
            overrides.setdefault("regions", 0)


def _create_option_spec(option_field: Field[Any]) -> OptionSpec:
    """Return the spec of a field that is annotated as `T`, `T | None` or `Sequence[T]`."""
    annotation: Any = option_field.type
    type_arguments = get_args(annotation)
    return OptionSpec(
        name=option_field.name,
        value_type=type_arguments[0] if type_arguments else annotation,
        is_list=get_origin(annotation) is Sequence,
        **option_field.metadata,
    )


_FIELD_SPECS = {
    option_field.name: _create_option_spec(option_field)
    for option_field in fields(Options)
    if option_field.metadata
}

OPTION_SPECS = {
    # Not a field of `Options`: it selects which of a model's defaults the other options override.
    "detail": OptionSpec("detail", bool, "Generate several sentences instead of one."),
    **_FIELD_SPECS,
}
"""Every keyword of `Captioner.resolve_options`, by name."""

Options.__doc__ = f"{Options.__doc__}\n\nArgs:\n" + "".join(
    f"    {spec.name}: {spec.help}\n" for spec in _FIELD_SPECS.values()
)


def _normalize_phrases(name: str, value: str | Sequence[str]) -> tuple[str, ...]:
    """Return the distinct, non-empty phrases of the option `name`, with whitespace collapsed."""
    phrases = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(phrase, str) for phrase in phrases):
        raise CutlineError(f"`{name}` must be a string or a list of strings, not {value!r}")
    collapsed = (" ".join(phrase.split()) for phrase in phrases)
    return tuple(dict.fromkeys(phrase for phrase in collapsed if phrase))


def _parse_box(value: str | Sequence[float]) -> tuple[float, ...]:
    """Return left, top, width and height from four numbers or a string such as "10,20,300,200", or ()."""
    coordinates = value.replace(",", " ").split() if isinstance(value, str) else value
    with suppress(ValueError, TypeError):
        box = tuple(map(float, coordinates))
        if not box or (len(box) == 4 and math.isfinite(sum(box)) and min(box[2:]) > 0):
            return box
    raise CutlineError(
        f"`box` must be left, top, width and height in pixels, such as 10,20,300,200, not {value!r}"
    )
