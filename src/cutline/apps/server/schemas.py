"""The request and response schemas of the native API. `Captioner.resolve_options` checks option values."""

import math
from types import GenericAlias
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import BaseModel, Field, create_model

from cutline.decoding.limits import MAX_ROWS
from cutline.decoding.options import OPTION_SPECS, OptionSpec

ShortString = Annotated[str, Field(max_length=200)]
ModelName = Annotated[ShortString, Field(description="One of /v1/models. By default, the first.")]

# The options that the server restricts further: the type that it accepts, and an addition to the help text.
_RESTRICTED_OPTIONS: dict[str, tuple[Any, str]] = {
    "keywords": (Literal["auto"], "The server reads no files, so it accepts only auto."),
    "style": (ShortString, "/v1/models lists them."),
}


def _create_optional_field(description: str) -> Any:
    return Field(None, description=description)


def _create_option_field(spec: OptionSpec) -> Any:
    """Return the `(annotation, field)` pair that `create_model` takes for an option."""
    annotation: Any = GenericAlias(list, spec.value_type) if spec.is_list else spec.value_type
    description = spec.help
    if spec.name in _RESTRICTED_OPTIONS:
        annotation, note = _RESTRICTED_OPTIONS[spec.name]
        description = f"{description} {note}"
    return annotation | None, _create_optional_field(description)


def _add_limits_to_schema(schema: dict[str, Any]) -> None:
    """Copy each option's limits into the OpenAPI schema, as documentation. `Options` enforces them."""
    for name, spec in OPTION_SPECS.items():
        field_schema = schema["properties"][name]
        value_schema = field_schema.get("anyOf", [field_schema])[0]
        limits = {
            "minimum": spec.minimum,
            "maximum": MAX_ROWS if name in ("beam", "n") else spec.maximum,
            "maxItems": spec.max_items,
        }
        value_schema.update({key: limit for key, limit in limits.items() if math.isfinite(limit)})


if TYPE_CHECKING:  # A type checker cannot use a class that is created at run time as a base class.

    class _OptionFields(BaseModel):
        def __getattr__(self, name: str) -> Any: ...

else:
    _OptionFields = create_model(
        "_OptionFields", **{name: _create_option_field(spec) for name, spec in OPTION_SPECS.items()}
    )


class CaptionOptions(_OptionFields, extra="forbid", json_schema_extra=_add_limits_to_schema):
    """The generation options. An omitted option keeps the model's default."""

    def to_overrides(self) -> dict[str, Any]:
        """Return the options that are set, as keywords for `Captioner.resolve_options`."""
        return self.model_dump(include=set(OPTION_SPECS), exclude_none=True)


class CaptionRequest(CaptionOptions):
    image: str = Field(description="A data URI, such as data:image/jpeg;base64,/9j/4AAQ...")
    model: ModelName = "default"


class ImageUpload(BaseModel, extra="forbid"):
    image: UploadFile


class CaptionUpload(CaptionOptions, ImageUpload):
    model: ModelName = "default"


class CaptionResponse(BaseModel):
    caption: str
    logprob: float | None = Field(description="The natural log of the caption's probability under the model.")
    score: float | None = Field(description="The score that captions are ranked by.")
    cut_off: bool = Field(False, description="Whether the caption was truncated at max_length.")
    keyword: str | None = _create_optional_field(
        "The proposed keyword or detected object that the caption was generated for."
    )
    box: list[int] | None = _create_optional_field(
        "The region that the caption describes: left, top, width and height, in pixels."
    )
    size: list[int] | None = _create_optional_field("The image's width and height, if there are boxes.")
    alternatives: list["CaptionResponse"] = Field([], description="The next best captions.")
    regions: list["CaptionResponse"] = Field([], description="The captions of detected objects.")


class ExplainUpload(ImageUpload):
    caption: str = Field(description="The caption to explain.")
    model: ModelName = "default"
    style: ShortString = Field("", description="The style that the caption was generated with.")


class WordHeatmap(BaseModel):
    text: str
    light: str = Field(description="The word's heatmap: a data URI of a grayscale image. Brighter is higher.")
    box: list[float] = Field(description="The peak region's left, top, right and bottom, from 0 to 1.")
    note: str = Field(description="The sentinel's weight or the attended concept, if the model has one.")


class ExplainResponse(BaseModel):
    legend: str = Field(description="What the heatmaps measure.")
    words: list[WordHeatmap]
