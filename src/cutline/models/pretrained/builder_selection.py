"""Select SmolVLM's builder and the input resolution of its vision tower. Both depend on the precision."""

from pathlib import Path

from PIL import Image

from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.errors import CutlineError
from cutline.runtime.device import DeviceConfig
from cutline.storage.hub import read_json_config

MODELING_MODULE = "cutline.models.pretrained.modeling"

# The input size for int8, by the model's native size. 448 saves a quarter of the vision tower's compute.
# At 384, the likelihood of reference captions drops measurably.
_LOW_RESOLUTION_IMAGE_SIZES = {512: 448}


def create_image_encoder(model_directory: Path, device_config: DeviceConfig) -> PretrainedImageEncoder:
    image_size = get_image_size(model_directory, _is_low_resolution(device_config))
    return PretrainedImageEncoder(
        model_directory, device_config, select_builder(device_config), image_size, Image.Resampling.LANCZOS
    )


def get_image_size(model_directory: Path, low_resolution: bool) -> int:
    """Return the side of the square input in pixels. Raise `CutlineError` if the model is not a SmolVLM."""
    config = read_json_config(model_directory / "config.json")
    if config.get("model_type") not in ("idefics3", "smolvlm"):
        raise CutlineError(
            f"{model_directory}: a {config.get('model_type')} model, not one of the SmolVLM family"
        )
    image_size: int = config["vision_config"]["image_size"]
    return _LOW_RESOLUTION_IMAGE_SIZES.get(image_size, image_size) if low_resolution else image_size


def select_builder(device_config: DeviceConfig) -> str:
    """Return the "module:function" name that `load_session_factories` takes."""
    function_name = "build_low_resolution_modules" if _is_low_resolution(device_config) else "build_modules"
    return f"{MODELING_MODULE}:{function_name}"


def _is_low_resolution(device_config: DeviceConfig) -> bool:
    return device_config.precision == "int8"
