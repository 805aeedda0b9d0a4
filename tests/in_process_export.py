"""Compile in the test's process, since a child process spends seconds on imports.

`test_offline.py` and the first load in `test_real_models.py` use the child process.
"""

import subprocess
import warnings
from pathlib import Path
from types import SimpleNamespace

from cutline.runtime import export, openvino_backend
from cutline.runtime.device import select_device_config


def patch_exporter(patch):
    def run_exporter(command, **options):
        builder, model_directory, precision, output_directory = command[-4:]
        device_config = select_device_config("cpu", precision)
        with warnings.catch_warnings(action="ignore"):  # The child's output is discarded too.
            export.export_model(builder, Path(model_directory), device_config, Path(output_directory))
        return subprocess.CompletedProcess(command, 0)

    patch.setattr(
        openvino_backend, "subprocess", SimpleNamespace(run=run_exporter, DEVNULL=subprocess.DEVNULL)
    )
