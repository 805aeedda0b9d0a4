"""Over random sequences of runs, edits and kills, no text that a person wrote is lost or shadowed."""

import json
import os
import random
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
from fake_captioner import read_training_captions

SEED_COUNT = int(os.environ.get("CUTLINE_TEST_SEED_COUNT", "40"))
STEP_COUNT = 12
STEMS = "abc"


class Killed(BaseException):
    pass


@contextmanager
def kill_after(operation_count):
    """From the given write on, every change to a file raises, so that no cleanup can run either."""
    counter = count()

    def wrap_function(function, is_write=lambda *_, **__: True):
        def call_or_raise(*arguments, **keywords):
            if is_write(*arguments, **keywords) and next(counter) >= operation_count:
                raise Killed
            return function(*arguments, **keywords)

        return call_or_raise

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        patch.setattr(os, "replace", wrap_function(os.replace))
        patch.setattr(os, "unlink", wrap_function(os.unlink))
        patch.setattr(
            Path, "open", wrap_function(Path.open, lambda path, mode="r", *_, **__: mode not in ("r", "rb"))
        )
        yield


class Person:
    """Writes captions as a user would: in the file that already has theirs, or else in any."""

    def __init__(self, directory, rng):
        self.directory = directory
        self.rng = rng
        self.texts = {}
        self.formats = {}
        self._numbers = count()

    def write_caption(self, stem):
        text = f"Mine {next(self._numbers)}."
        file_format = self.formats.setdefault(stem, self.rng.choice(["txt", "jpg.txt", "metadata", "csv"]))
        print("edit", stem, file_format, text, file=sys.__stderr__)
        if file_format == "metadata":
            self._replace_line("metadata.jsonl", stem, json.dumps({"file_name": f"{stem}.jpg", "text": text}))
        elif file_format == "csv":
            self._replace_line("captions.csv", stem, f"{stem}.jpg,{text}")
        else:
            (self.directory / f"{stem}.{file_format}").write_text(text)
        self.texts[stem] = text  # Not reached if the write is part of a kill.

    def _replace_line(self, name, stem, new_line):
        file = self.directory / name
        lines = file.read_text().splitlines() if file.exists() else []
        file.write_text("\n".join([*(line for line in lines if f"{stem}.jpg" not in line), new_line]) + "\n")


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_person_text_is_never_lost_or_shadowed(photos, run_cli, captioner, monkeypatch, seed):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    rng = random.Random(seed)
    person = Person(photos, rng)
    run_cli("caption", photos, "--write", rng.choice(["txt", "metadata"]))

    def run_caption(*options):
        captioner.fingerprint = f"Draft {rng.random()}"
        targets = rng.sample(["txt", "metadata", "xmp"], rng.randint(1, 3))
        paths = rng.choice([[photos], [photos], [photos / f"{rng.choice(STEMS)}.jpg"]])
        options += tuple(word for target in targets for word in ("--write", target))
        options += rng.choice([(), ("-o", "report.csv"), ("-o", photos / "report.jsonl")])
        operation_count = rng.choice([rng.randrange(30), 1000])
        print("caption", *paths, *options, "killed after", operation_count, file=sys.__stderr__)
        with kill_after(operation_count):
            assert run_cli("caption", *paths, *options).exit_code == 0

    def find_hidden_texts():
        captions = read_training_captions(photos)
        return {text for stem, text in person.texts.items() if captions.get(f"{stem}.jpg") != [text]}

    for _ in range(STEP_COUNT):
        action = rng.choice(["edit", "edit", "run", "edit_during_run", "regenerate", "overwrite"])
        if action == "edit":
            person.write_caption(rng.choice(STEMS))
        elif action == "edit_during_run":
            captioner.before_image = lambda image: person.write_caption(rng.choice(STEMS))
            run_caption("--regenerate")
            captioner.before_image = lambda image: None
        elif action == "overwrite":
            run_caption("--overwrite")
            if rng.random() < 0.5:
                run_caption(*rng.choice([(), ("--regenerate",), ("--overwrite",)]))
            for _ in range(3):
                if find_hidden_texts():
                    run_cli("edit", photos, "--undo", "--write")
        else:
            run_caption(*["--regenerate"] * (action == "regenerate"))
        assert not find_hidden_texts()
