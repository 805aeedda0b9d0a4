"""A fake model that a Ray worker can import quickly, and helpers for inputs and output.

An image file's text is its caption, except that "bad" gives an error, and that "kill-worker" and
"kill-driver" kill that process the first time that they are captioned.
"""

import io
import json
import os
import signal
import tarfile
from dataclasses import dataclass
from pathlib import Path

from cutline.apps.batch_inference.cluster import WorkerPool
from cutline.apps.batch_inference.model_spec import LoadedModel
from cutline.data.caption import Caption


@dataclass(frozen=True)
class FakeModelSpec:
    directory: Path
    model: str = "light"  # The name that the stored output in format-1/ was written with.

    def load_model(self, device):
        return LoadedModel({"model": self.model}, lambda images: map(self._caption_image, images))

    def pop_captioned_texts(self):
        """Return the texts that any process has captioned since the last call."""
        log = self.directory / "captioned.log"
        texts = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return texts

    def _caption_image(self, image):
        text = image.decode()
        with (self.directory / "captioned.log").open("a") as log:
            print(text, file=log)
        if text.startswith("kill") and not (self.directory / text).exists():
            (self.directory / text).touch()
            pid = os.getpid() if text == "kill-worker" else int((self.directory / "driver").read_text())
            os.kill(pid, signal.SIGKILL)
            signal.pause()  # Ray terminates the workers of a dead driver.
        return Caption(error="not an image") if text == "bad" else Caption(text, -1.0, -0.5)


class SerialPool(WorkerPool):
    """A worker pool that runs each unit in this process."""

    def map_unordered(self, function, items):
        return map(function, items)


def read_output_captions():
    return [row.get("caption") for row in read_rows(Path("out"))]


def save_files(directory, texts):
    directory.mkdir(parents=True, exist_ok=True)
    for index, text in enumerate(texts):
        (directory / f"{index:02}.jpg").write_text(text)
    return directory


def create_tar(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, format=tarfile.GNU_FORMAT) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def read_rows(directory):
    rows = [json.loads(line) for part in directory.glob("*.jsonl") for line in part.read_bytes().splitlines()]
    return sorted(rows, key=lambda row: (row.get("shard", ""), row["file"]))
