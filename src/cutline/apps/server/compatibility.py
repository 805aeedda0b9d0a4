"""Rules shared by the OpenAI and Hugging Face routes, so that no field of those APIs is ignored."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from cutline.errors import CutlineError


class ThirdPartyRequest(BaseModel, extra="allow"):
    """Declares the fields that are applied. `require_neutral_values` must check the others."""


def require_neutral_values(request: ThirdPartyRequest, neutral_values: Mapping[str, Sequence[Any]]) -> None:
    """Raise `CutlineError` for an undeclared field, unless its value is null or in `neutral_values`."""
    for name, value in (request.model_extra or {}).items():
        allowed = neutral_values.get(name, ())
        if value is not None and value not in allowed:
            alternatives = "".join(f", or send {json.dumps(neutral)}" for neutral in allowed)
            raise CutlineError(f"{name[:100]} is not supported: omit it{alternatives}")


def merge_options(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """Return the union of the options in `sources`. Raise `CutlineError` if two values conflict."""
    merged: dict[str, Any] = {}
    for source in sources:
        for name, value in source.items():
            if value is None:
                continue
            if name == "max_length":  # The lower limit satisfies both.
                merged[name] = min(value, merged.get(name, value))
            elif merged.setdefault(name, value) != value:
                raise CutlineError(f"the request sets {name} twice, with different values")
    if merged.get("regions"):
        raise CutlineError("regions is not supported here, since this response has no boxes: use /caption")
    return merged
