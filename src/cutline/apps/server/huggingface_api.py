"""Hugging Face's image-to-text task, in the request format of its Inference Endpoints."""

from typing import Any, Literal

from fastapi import APIRouter, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError

from cutline.apps.server.compatibility import ThirdPartyRequest, merge_options, require_neutral_values
from cutline.apps.server.schemas import CaptionOptions
from cutline.apps.server.service import RequestContextDependency, decode_data_uri
from cutline.decoding.limits import MAX_WORDS

router = APIRouter()

_OPENAPI_REQUEST_BODY = {
    "requestBody": {"content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}
}

# Parameters that are not implemented, each with the values at which it has no effect.
_NEUTRAL_VALUES = {
    "early_stopping": (True, False),  # The search always ends when `num_beams` captions have finished.
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "num_beam_groups": (1,),
    "penalty_alpha": (0,),
    "typical_p": (1,),
    "use_cache": (True, False),  # It does not affect the result.
}


class _GenerationParameters(ThirdPartyRequest):
    """The task's `generation_parameters`."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    num_beams: int | None = None
    min_length: int | None = None
    min_new_tokens: int | None = None
    max_length: int | None = Field(default=None, ge=1)
    max_new_tokens: int | None = Field(default=None, ge=1)

    def to_overrides(self) -> dict[str, Any]:
        require_neutral_values(self, _NEUTRAL_VALUES)
        overrides: dict[str, Any] = {
            "beam": self.num_beams,
            "min_length": self.min_new_tokens or self.min_length or None,
            "max_length": _clamp_length(self.max_new_tokens or self.max_length),
        }
        has_sampling_values = self.temperature not in (None, 1) or self.top_k or self.top_p not in (None, 1)
        if self.do_sample or (self.do_sample is None and has_sampling_values):
            overrides["temperature"] = self.temperature
            overrides["top_k"] = self.top_k or None  # In transformers, 0 disables it.
            overrides["top_p"] = self.top_p
        return {name: value for name, value in overrides.items() if value is not None}


class _TaskParameters(CaptionOptions):
    max_new_tokens: int | None = Field(default=None, ge=1)
    generation_parameters: _GenerationParameters | None = None

    def to_overrides(self) -> dict[str, Any]:
        generation = self.generation_parameters or _GenerationParameters()
        length_limit = {"max_length": _clamp_length(self.max_new_tokens)}
        overrides = merge_options(generation.to_overrides(), length_limit, super().to_overrides())
        if generation.do_sample:
            overrides.setdefault("temperature", 1.0)
        return overrides


class _ImageToTextRequest(BaseModel, extra="forbid"):
    inputs: str
    parameters: _TaskParameters | None = None
    options: dict[Literal["use_cache", "wait_for_model"], bool] | None = None
    """Settings of Hugging Face's hosted service, which do not affect the result."""


def _clamp_length(max_tokens: int | None) -> int | None:
    return max_tokens and min(max_tokens, MAX_WORDS)


class GeneratedText(BaseModel):
    generated_text: str


@router.post(
    "/",
    summary="Caption an image with the default model (Hugging Face API)",
    openapi_extra=_OPENAPI_REQUEST_BODY,
)
async def caption_with_default_model(
    request: Request, context: RequestContextDependency
) -> list[GeneratedText]:
    """The body is the image, or JSON: {"inputs": its base64, "parameters": any option of /caption}."""
    return await caption_with_model("default", request, context)


@router.post(
    "/models/{model:path}",
    summary="Caption an image with the named model (Hugging Face API)",
    openapi_extra=_OPENAPI_REQUEST_BODY,
)
async def caption_with_model(
    model: str, request: Request, context: RequestContextDependency
) -> list[GeneratedText]:
    captioner = context.get_captioner(model)
    body = await request.body()
    if request.headers.get("content-type", "").lower().startswith("application/json"):
        try:
            payload = _ImageToTextRequest.model_validate_json(body)
        except ValidationError as error:
            raise RequestValidationError(error.errors()) from error
        image = decode_data_uri(payload.inputs, allow_raw_base64=True)
        overrides = (payload.parameters or _TaskParameters()).to_overrides()
    else:
        image = body
        overrides = {}
    best = await context.caption_image(captioner, image, **overrides)
    return [GeneratedText(generated_text=caption.text) for caption in (best, *best.alternatives)]
