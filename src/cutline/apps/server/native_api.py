"""The native API: captions, explanations, previews and the health check."""

from typing import Annotated, Any

from fastapi import APIRouter, File, Response

from cutline.apps.explain.explanation import Explanation, WordAttribution
from cutline.apps.preview import create_jpeg_thumbnail
from cutline.apps.server.schemas import (
    CaptionRequest,
    CaptionResponse,
    CaptionUpload,
    ExplainResponse,
    ExplainUpload,
    ImageUpload,
    WordHeatmap,
)
from cutline.apps.server.service import RequestContextDependency, decode_data_uri
from cutline.data.writers.html_gallery import to_data_uri

router = APIRouter()

_PREVIEW_SIZE = 768  # The longer side, in pixels.
_HEATMAP_SIZE = 160
_CAPTION_ROUTE_OPTIONS: dict[str, Any] = {
    "response_model": CaptionResponse,
    "response_model_exclude_unset": True,
}


@router.post("/caption", summary="Caption an image that is sent in JSON", **_CAPTION_ROUTE_OPTIONS)
async def caption_data_uri(request: CaptionRequest, context: RequestContextDependency) -> dict[str, Any]:
    captioner = context.get_captioner(request.model)
    image = decode_data_uri(request.image)
    caption = await context.caption_image(captioner, image, **request.to_overrides())
    return caption.to_row()


@router.post("/caption/upload", summary="Caption an image that is sent in a form", **_CAPTION_ROUTE_OPTIONS)
async def caption_upload(
    form: Annotated[CaptionUpload, File()], context: RequestContextDependency
) -> dict[str, Any]:
    """Repeat a field to send a list."""
    captioner = context.get_captioner(form.model)
    image = await form.image.read()
    caption = await context.caption_image(captioner, image, **form.to_overrides())
    return caption.to_row()


@router.post("/explain", summary="Compute a heatmap for each word of a caption")
async def explain_upload(
    form: Annotated[ExplainUpload, File()], context: RequestContextDependency
) -> ExplainResponse:
    """A model that exposes no attention weights, such as the default, encodes the image 26 times for this."""
    captioner = context.get_captioner(form.model)
    image = await form.image.read()
    explanation = await context.explain_caption(captioner, image, form.caption, form.style)
    words = await context.run_on_loader_thread(
        lambda: [_create_word_heatmap(word, explanation) for word in explanation.words]
    )
    return ExplainResponse(legend=explanation.legend, words=words)


@router.post("/preview", summary="Create a JPEG thumbnail of an image", response_class=Response)
async def create_preview(form: Annotated[ImageUpload, File()], context: RequestContextDependency) -> Response:
    """It is upright and in sRGB, like the models' input. Few browsers can display HEIC or TIFF."""
    content = await form.image.read()
    jpeg = await context.run_on_loader_thread(lambda: create_jpeg_thumbnail(content, _PREVIEW_SIZE))
    return Response(jpeg, media_type="image/jpeg")


@router.get("/health", summary="Responds once the models are loaded, and requires no API key")
async def get_health() -> dict[str, str]:
    return {"status": "ok"}


def _create_word_heatmap(word: WordAttribution, explanation: Explanation) -> WordHeatmap:
    thumbnail = explanation.image.copy()
    thumbnail.thumbnail((_HEATMAP_SIZE, _HEATMAP_SIZE))
    heatmap_uri = to_data_uri(explanation.render_heatmap(word, thumbnail))
    top_region_box = explanation.region_boxes[int(word.weights.argmax())]
    box = list(top_region_box) if word.weights.any() else []
    return WordHeatmap(text=word.text, light=heatmap_uri, box=box, note=word.annotation)
