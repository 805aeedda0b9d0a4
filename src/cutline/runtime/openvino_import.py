"""Import OpenVINO only from this module: a direct import writes a tracking ID and sends telemetry."""

import sys

# If its telemetry package cannot be imported, OpenVINO falls back to a no-op stub.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402
import openvino.passes  # noqa: E402

__all__ = ["openvino"]
