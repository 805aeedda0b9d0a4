import os
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

REPOSITORY_DIRECTORY = Path(__file__).parents[2]


def test_wheel_captions_outside_repository(photos, tiny_arguments):
    install_options = ["--quiet", "--no-deps", "--target", "site"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *install_options, REPOSITORY_DIRECTORY], check=True
    )
    environment = os.environ | {"PYTHONPATH": "site"}
    import_command = [sys.executable, "-c", "import cutline; print(cutline)"]
    assert b"site/cutline" in subprocess.check_output(import_command, env=environment)
    output = subprocess.check_output(["site/bin/cutline", *tiny_arguments, photos], env=environment)
    assert len(output.splitlines()) == 3


def test_base_install_excludes_optional_dependencies():
    base_requirements = [requirement for requirement in requires("cutline") if "extra ==" not in requirement]
    assert not [
        name for name in base_requirements if name.startswith(("torchvision", "exiv2", "pycocoevalcap"))
    ]
