"""`cutline.explain`: attribute each word of a caption to image regions, and list the model's detections."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageStat
from torch import Tensor

from cutline.apps.explain.explanation import Explanation, WordAttribution
from cutline.data.images import ImageSource, load_image
from cutline.decoding.limits import MAX_CHARACTERS
from cutline.decoding.options import Options
from cutline.encoders.features import Detection, ImageFeatures
from cutline.errors import CutlineError
from cutline.models.caption_model import AutoregressiveModel, CaptionModel
from cutline.models.reranking import RerankedModel
from cutline.models.teacher_forcing import TeacherForcingOutput, run_teacher_forcing_from_state
from cutline.pipelines.captioner import Captioner, load
from cutline.pipelines.model_loading import ModelName
from cutline.text.sentences import count_words

_THUMBNAIL_SIZE = 768
_OCCLUSION_GRID_SIZE = 5
_MAX_TOKENS = 200
_CONDITIONING_OPTIONS = ("prompt", "detail", "style")

ForwardPassRunner = Callable[[Callable[[], Any]], Any]
"""Calls a function that makes one forward pass, and returns its result. The server schedules these."""


def explain(
    image: ImageSource,
    model: Captioner | ModelName | Sequence[ModelName] = "default",
    *,
    caption: str | None = None,
    occlusion: bool = False,
    device: str = "auto",
    precision: str = "auto",
    **options: Any,
) -> Explanation:
    """Attribute each word of a caption to regions of the image.

    Args:
        image: An image, in any form that `Captioner.caption` accepts.
        model: A loaded `Captioner`, or any model name or list of names that `load` accepts.
        caption: The caption to explain. By default, the model generates one.
        occlusion: If True, measure how much each word's log-probability decreases when each patch is masked.
            An autoregressive model without attention or alignment weights always uses occlusion.
        device: As in `load`. Must be "auto" if `model` is a `Captioner`.
        precision: As in `load`. Must be "auto" if `model` is a `Captioner`.
        **options: Generation options, as in `Options`. `n` must be 1. Only `prompt`, `detail` and `style` can
            be combined with `caption`.

    Returns:
        The caption with each word's region weights. With `box` or `regions`, the captioned boxes instead.
    """
    if not isinstance(model, Captioner):
        model = load(model, device=device, precision=precision)
    elif (device, precision) != ("auto", "auto"):
        raise CutlineError("`device` and `precision` apply to a model name, not to a loaded Captioner")
    if caption is not None:
        return explain_caption(image, model, caption, options, occlusion)

    resolved_options = model.resolve_options(**options)
    if resolved_options.n > 1:
        raise CutlineError(f"explain shows one caption, so `n` must be 1, not {resolved_options.n}")
    if occlusion and (resolved_options.box or resolved_options.regions):
        raise CutlineError("`occlusion` cannot be combined with `box` or `regions`, which are drawn as boxes")
    generated = model.caption(image, **options)
    if generated.size:
        boxes = [Detection(number, 1.0, tuple(box)) for number, box in generated.get_numbered_boxes()]
        region_captions = [region.text for region in generated.regions or [generated]]
        return Explanation(_load_thumbnail(image), generated.text, "", [], boxes, [], region_captions)
    conditioning = {name: options[name] for name in _CONDITIONING_OPTIONS if name in options}
    return explain_caption(image, model, generated.text, conditioning, occlusion)


def explain_caption(
    image: ImageSource,
    captioner: Captioner,
    caption: str,
    overrides: dict[str, Any],
    occlusion: bool = False,
    run_pass: ForwardPassRunner = lambda forward: forward(),
) -> Explanation:
    """Explain `caption` under the options in `overrides`. Every forward pass goes through `run_pass`."""
    for name, value in overrides.items():
        if value is not None and name not in _CONDITIONING_OPTIONS:
            raise CutlineError(f"`{name}` cannot be combined with `caption`: no caption is generated")
    options = captioner.resolve_options(**overrides)
    model = captioner.model.model if isinstance(captioner.model, RerankedModel) else captioner.model
    if model.styles_in_second_pass:  # That pass does not read the image, so the unstyled model is explained.
        options = replace(options, style="")
    if occlusion and not isinstance(model, AutoregressiveModel):
        raise CutlineError("`occlusion` needs token probabilities, which this model does not provide")
    if len(caption) > MAX_CHARACTERS:
        raise CutlineError(f"a caption to explain must have at most {MAX_CHARACTERS} characters")
    token_ids = model.encode_caption(caption)
    if not 0 < len(token_ids) <= _MAX_TOKENS:
        raise CutlineError(
            f"a caption to explain must have from 1 to {_MAX_TOKENS} tokens, not {len(token_ids)}"
        )

    def run_inference(forward: Callable[[], Any]) -> Any:
        return run_pass(partial(_run_inference, model, forward))

    thumbnail = _load_thumbnail(image)
    features = run_inference(partial(model.encoder.encode, [model.encoder.preprocess_image(image)]))
    detections = run_inference(partial(model.get_detections, features))
    if not isinstance(model, AutoregressiveModel):
        return Explanation(thumbnail, caption, "", [], detections, [])
    if not model.tokenizer.special_token_ids.isdisjoint(token_ids):
        model.tokenizer.encode(caption)  # Raises an error that names the out-of-vocabulary word.
    return _compute_word_attributions(
        model, thumbnail, caption, token_ids, features, detections, occlusion, options, run_inference
    )


def _load_thumbnail(image: ImageSource) -> Image.Image:
    thumbnail = load_image(image, _THUMBNAIL_SIZE).copy()
    thumbnail.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    return thumbnail


def _run_inference(model: CaptionModel, forward: Callable[[], Any]) -> Any:
    with torch.inference_mode(), model.device_config.acquire_compute_lock():
        return forward()


def _run_teacher_forcing(
    model: AutoregressiveModel[Any], features: Tensor, token_ids: list[int], options: Options
) -> TeacherForcingOutput:
    return run_teacher_forcing_from_state(model, model.init_state(features, options), [token_ids], [0])


def _compute_word_attributions(
    model: AutoregressiveModel[Any],
    thumbnail: Image.Image,
    caption: str,
    token_ids: list[int],
    features: Tensor,
    detections: list[Detection],
    occlusion: bool,
    options: Options,
    run_pass: ForwardPassRunner,
) -> Explanation:
    extras = run_pass(partial(_run_teacher_forcing, model, features, token_ids, options)).extras
    alignment = run_pass(partial(model.compute_alignment, features, token_ids))
    # `weights` is (tokens, regions).
    if occlusion or (alignment is None and extras.get("attention") is None):
        method = "occlusion"
        weights, boxes = _compute_occlusion_scores(model, thumbnail, token_ids, options, run_pass)
    else:
        method = "attention" if alignment is None else "alignment"
        weights = extras["attention"] if alignment is None else alignment
        boxes = ImageFeatures.from_packed(features).boxes[0]

    words = []
    for text, positions in _group_tokens_by_word(model, token_ids):
        word_weights = weights[positions].float().sum(dim=0).clamp(min=0)
        if method != "occlusion":  # Log-probabilities are summed over a word's tokens, and weights averaged.
            word_weights = word_weights / len(positions)
        sentinel_weight = float(extras["sentinel"][positions].mean()) if "sentinel" in extras else None
        concept = None
        if "concepts" in extras:
            concept = detections[int(extras["concepts"][positions].sum(dim=0).argmax())].label
        words.append(WordAttribution(text, word_weights.cpu().numpy(), sentinel_weight, concept))
    return Explanation(
        thumbnail, caption, method, words, detections, list(map(tuple, boxes.float().tolist()))
    )


def _compute_occlusion_scores(
    model: AutoregressiveModel[Any],
    thumbnail: Image.Image,
    token_ids: list[int],
    options: Options,
    run_pass: ForwardPassRunner,
) -> tuple[Tensor, Tensor]:
    """Return the decrease in log-probability (tokens, patches) from masking each patch, and their boxes.

    A patch is masked with the image's mean color.
    """
    corners = [[x, y, x + 1, y + 1] for y, x in product(range(_OCCLUSION_GRID_SIZE), repeat=2)]
    boxes = torch.tensor(corners) / _OCCLUSION_GRID_SIZE
    pixel_boxes = (boxes.numpy() * np.tile(thumbnail.size, 2)).round().astype(int).tolist()
    mean_color = tuple(map(round, ImageStat.Stat(thumbnail).mean))

    def compute_logprobs(image: Image.Image) -> Tensor:
        features = model.encoder.encode([model.encoder.preprocess_image(image)])
        return _run_teacher_forcing(model, features, token_ids, options).compute_logprobs()

    baseline_logprobs = run_pass(partial(compute_logprobs, thumbnail))
    occluded_logprobs = []
    for pixel_box in pixel_boxes:
        occluded_image = thumbnail.copy()
        occluded_image.paste(mean_color, tuple(pixel_box))
        occluded_logprobs.append(run_pass(partial(compute_logprobs, occluded_image)))
    return baseline_logprobs[:, None] - torch.stack(occluded_logprobs, dim=1), boxes


def _group_tokens_by_word(model: CaptionModel, token_ids: list[int]) -> list[tuple[str, list[int]]]:
    """Return each word with the positions of its tokens. Punctuation belongs to the preceding word."""
    prefixes = [model.tokenizer.decode(token_ids[:end]) for end in range(len(token_ids) + 1)]
    starts = [0]
    for position in range(1, len(token_ids)):
        if count_words(prefixes[position + 1]) > count_words(prefixes[position]) > 0:
            starts.append(position)
    spans = zip(starts, [*starts[1:], len(token_ids)], strict=True)
    return [(prefixes[end][len(prefixes[start]) :].strip(), list(range(start, end))) for start, end in spans]
