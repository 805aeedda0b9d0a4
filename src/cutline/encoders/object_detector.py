"""A pretrained object detector for COCO's 80 categories: DETR (Carion et al., 2020)."""

from collections.abc import Sequence

from PIL import Image

from cutline.encoders.boxes import apply_nms
from cutline.encoders.encoder import PretrainedImageEncoder
from cutline.encoders.features import Detection
from cutline.runtime.device import DeviceConfig
from cutline.storage.hub import read_json_config, resolve_model_directory

DEFAULT_DETECTOR = "facebook/detr-resnet-50"

_NMS_IOU_THRESHOLD = 0.5


class ObjectDetector:
    def __init__(self, device_config: DeviceConfig) -> None:
        directory = resolve_model_directory(DEFAULT_DETECTOR)
        self._encoder = PretrainedImageEncoder.from_directory(directory, device_config, "build_detector")
        self._id_to_label: dict[str, str] = read_json_config(directory / "config.json")["id2label"]

    def detect_objects(
        self, images: Sequence[Image.Image], confidence_threshold: float, max_detections: int = 100
    ) -> list[list[Detection]]:
        """Return each image's detections after non-maximum suppression, by descending confidence."""
        pixels = [self._encoder.preprocess_image(image) for image in images]
        results = []
        for predictions in self._encoder.encode(pixels):  # (queries, 6): confidence, class ID, box
            candidates = predictions[predictions[:, 0] >= confidence_threshold]
            kept_indices = apply_nms(candidates[:, 2:], candidates[:, 0], _NMS_IOU_THRESHOLD, max_detections)
            detections = [
                Detection(self._id_to_label[str(round(class_id))], confidence, tuple(box))
                for confidence, class_id, *box in candidates[kept_indices].tolist()
            ]
            results.append(detections)
        return results
