"""OpenAI's chat completions and models APIs, for clients that have a configurable base URL."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Response

from cutline.apps.server.chat_request import ChatRequest, Completion, create_chat_job
from cutline.apps.server.service import RequestContext, RequestContextDependency
from cutline.text.sentences import count_words

router = APIRouter(prefix="/v1")

_START_TIME = int(time.time())
# Hugging Face's client sends "dummy" when it is configured with only a URL.
_DEFAULT_MODEL_ALIASES = ("default", "dummy")


@router.get("/models/", include_in_schema=False)  # It would otherwise match `get_model` with an empty name.
@router.get("/models", summary="List the served models, with their styles")
async def list_models(context: RequestContextDependency) -> dict[str, Any]:
    return {"object": "list", "data": [await get_model(name, context) for name in context.service.captioners]}


@router.get("/models/{name:path}", summary="Get one of the served models")
async def get_model(name: str, context: RequestContextDependency) -> dict[str, Any]:
    model_name = _resolve_model_name(name, context)
    captioner = context.get_captioner(model_name)
    return {
        "id": model_name,
        "object": "model",
        "created": _START_TIME,
        "owned_by": "cutline",
        "styles": list(captioner.model.styles),
        "reads_prompt": bool(captioner.resolve_options().prompt),
    }


@router.post("/chat/completions", summary="Caption an image (OpenAI API)", response_model=None)
async def create_chat_completion(
    request: ChatRequest, context: RequestContextDependency
) -> dict[str, Any] | Response:
    """The user's text is the pretrained model's prompt. A model that reads no prompt returns its caption."""
    model_name = _resolve_model_name(request.model, context)
    captioner = context.get_captioner(model_name)
    job = create_chat_job(request, captioner)
    best = await context.caption_image(captioner, job.image, **job.overrides)
    completions = [job.create_completion(caption) for caption in [best, *best.alternatives][: request.n]]

    metadata = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model_name}
    word_count = sum(count_words(completion.text) for completion in completions)
    usage = {"prompt_tokens": 0, "completion_tokens": word_count, "total_tokens": word_count}
    if not request.stream:
        choices = [
            {
                "index": index,
                "message": _create_message(completion),
                "finish_reason": completion.finish_reason,
            }
            for index, completion in enumerate(completions)
        ]
        return {**metadata, "object": "chat.completion", "choices": choices, "usage": usage}
    chunks: list[dict[str, Any]] = [{"choices": [choice]} for choice in _iter_deltas(completions)]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps({**metadata, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    events.append("[DONE]")
    return Response("".join(f"data: {event}\n\n" for event in events), media_type="text/event-stream")


def _resolve_model_name(name: str, context: RequestContext) -> str:
    """If only one model is served, any name selects it, since some clients hard-code a model name."""
    captioners = context.service.captioners
    if name not in captioners and (name in _DEFAULT_MODEL_ALIASES or len(captioners) == 1):
        return context.service.default_model_name
    return name


def _create_message(completion: Completion) -> dict[str, str]:
    return {"role": "assistant", "content": completion.text}


def _iter_deltas(completions: list[Completion]) -> Iterator[dict[str, Any]]:
    """Yield each caption as a single delta, since no token is final until beam search ends."""
    for index, completion in enumerate(completions):
        yield {"index": index, "delta": _create_message(completion), "finish_reason": None}
        yield {"index": index, "delta": {}, "finish_reason": completion.finish_reason}
