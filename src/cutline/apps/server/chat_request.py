"""Translate an OpenAI chat request into an image and generation options."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field

from cutline.apps.server.chat_messages import IgnoredField, Message, parse_conversation
from cutline.apps.server.compatibility import ThirdPartyRequest, merge_options, require_neutral_values
from cutline.apps.server.schemas import CaptionOptions, ShortString
from cutline.data.caption import Caption
from cutline.decoding.limits import MAX_WORDS
from cutline.errors import CutlineError
from cutline.pipelines.captioner import Captioner
from cutline.text.sentences import find_sentence_ends

# An answer may be one word, and it ends at the model's EOS token.
_ANSWER_OPTIONS: dict[str, Any] = {"detail": True, "min_length": 1, "sentences": 0}
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({}, []),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "store": (False,),
}

StopSequence = Annotated[str, Field(max_length=200)]
Tools = Annotated[list[Any] | None, Field(description="Never called. Requiring a call is an error.")]


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class ChatRequest(ThirdPartyRequest):
    """Any other field is an error, unless its value is null or neutral, such as `frequency_penalty: 0`."""

    messages: list[Message] = Field(max_length=1000, description="The last image, and the text about it.")
    model: ShortString = Field("default", description="One of /v1/models. If only one is served, any name.")
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1, description="Counted in words.")
    max_completion_tokens: int | None = Field(None, ge=1, description="An alias of max_tokens.")
    stop: Annotated[list[StopSequence], Field(max_length=16)] | StopSequence | None = None
    options: CaptionOptions = Field(CaptionOptions(), description="Any option of /caption except regions.")

    tools: Tools = None
    functions: Tools = None
    parallel_tool_calls: IgnoredField = None
    user: IgnoredField = None
    safety_identifier: IgnoredField = None
    metadata: IgnoredField = None
    service_tier: IgnoredField = None
    prediction: IgnoredField = None
    prompt_cache_key: IgnoredField = None
    prompt_cache_options: IgnoredField = None
    prompt_cache_retention: IgnoredField = None


class Completion(NamedTuple):
    text: str
    finish_reason: str


@dataclass(frozen=True)
class ChatJob:
    image: bytes
    overrides: dict[str, Any]
    """Keyword arguments of `Captioner.resolve_options`."""
    stop_sequences: list[str]
    sentence_limit: int
    """The default sentence limit that applies to the reply, or 0. Reaching it is finish_reason "length"."""

    def create_completion(self, caption: Caption) -> Completion:
        stop_offsets = [caption.text.index(stop) for stop in self.stop_sequences if stop in caption.text]
        if stop_offsets:
            return Completion(caption.text[: min(stop_offsets)], "stop")
        is_truncated = caption.cut_off or 0 < self.sentence_limit <= len(find_sentence_ends(caption.text))
        return Completion(caption.text, "length" if is_truncated else "stop")


def create_chat_job(request: ChatRequest, captioner: Captioner) -> ChatJob:
    """Raise `CutlineError` for any part of `request` that `captioner` cannot apply."""
    require_neutral_values(request, _NEUTRAL_VALUES)
    conversation = parse_conversation(request.messages)
    overrides = merge_options(_get_sampling_options(request), request.options.to_overrides())
    for max_tokens in filter(None, (request.max_tokens, request.max_completion_tokens)):
        overrides = merge_options(overrides, {"max_length": min(max_tokens, MAX_WORDS)})
    stop_sequences = [request.stop] if isinstance(request.stop, str) else request.stop or []
    stop_sequences = list(filter(None, stop_sequences))

    default_prompt = captioner.model.get_default_options().prompt
    if not default_prompt:
        if conversation.instructions:
            raise CutlineError("a system message is not supported: this model does not read a prompt")
        return ChatJob(conversation.image, overrides, stop_sequences, sentence_limit=0)

    sentence_limit = 0
    prompt = conversation.build_prompt(default_prompt)
    detailed_options = captioner.model.get_default_options(detail=True)
    if prompt == detailed_options.prompt:
        if overrides.get("prompt", prompt) != prompt:
            raise CutlineError("the request sets prompt twice, with different values")
        overrides.setdefault("detail", True)
        if "max_length" in overrides:
            overrides.setdefault("sentences", 0)
        if "sentences" not in overrides and overrides["detail"]:
            sentence_limit = detailed_options.sentences
    elif prompt:
        overrides = _ANSWER_OPTIONS | merge_options(overrides, {"prompt": prompt})

    if overrides.get("sentences") == 0:
        stop_sequences = list(map(_replace_line_breaks, stop_sequences))
    return ChatJob(conversation.image, overrides, stop_sequences, sentence_limit)


def _replace_line_breaks(stop_sequence: str) -> str:
    """The model may generate line breaks, which become spaces in its reply."""
    if stop_sequence.isspace() and stop_sequence != " ":
        raise CutlineError("stop cannot be only a line break: this model's replies are joined into one line")
    return re.sub(r"\s+", " ", stop_sequence)


def _get_sampling_options(request: ChatRequest) -> dict[str, Any]:
    """Clients send `n=1`, `top_p=1` and `top_k` of 0 or -1 to mean no restriction."""
    return {
        "n": None if request.n == 1 else request.n,
        "temperature": request.temperature,
        "top_p": None if request.top_p == 1 else request.top_p,
        "top_k": None if request.top_k in (0, -1) else request.top_k,
        "seed": None if request.seed is None else request.seed % 2**63,  # OpenAI's may be negative.
    }
