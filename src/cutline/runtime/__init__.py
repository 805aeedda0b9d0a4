"""Devices, the PyTorch and OpenVINO backends, export and quantization."""
