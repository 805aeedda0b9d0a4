"""Pair the images of a WebDataset shard with their text files.

WebDataset splits a member's name at the first dot of its base name: `1.caption.txt` has the key `1` and the
extension `caption.txt`. Members with the same key belong together.
"""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import IO, NamedTuple

from cutline.data.file_listing import IMAGE_SUFFIXES
from cutline.data.readers.captions import ParseError
from cutline.data.readers.columns import CaptionRole, find_columns
from cutline.data.readers.tar import TarMember, iterate_members
from cutline.data.readers.text_io import add_error_context, decode_text, split_nonempty_lines

_TEXT_SUFFIXES = (".txt", ".caption", ".json")


@dataclass
class Sample:
    """An image and the text that belongs to it."""

    name: str
    image_index: int
    """Its index in `iterate_images`."""
    is_link: bool
    texts: dict[str, str] = field(default_factory=dict)
    """File contents by extension, such as `txt` or `caption.txt`."""
    captions: list[str] = field(default_factory=list)

    @property
    def json(self) -> str:
        """The content of `KEY.json`, or else of the only `KEY.FIELD.json`."""
        contents = [text for extension, text in self.texts.items() if extension.endswith(".json")]
        return self.texts.get("json", contents[0] if len(contents) == 1 else "{}")


class _TextFile(NamedTuple):
    name: str
    content: str


_Group = list[Sample | _TextFile]


def iterate_images(source: Path | IO[bytes]) -> Iterator[TarMember]:
    return (member for member in iterate_members(source) if _get_suffix(member.name) in IMAGE_SUFFIXES)


def read_samples(path: Path, role: CaptionRole) -> list[Sample]:
    """Return a sample for each image of the shard, in order."""
    samples: list[Sample] = []
    entries: list[tuple[tuple[int, str], Sample | _TextFile]] = []
    for member in iterate_members(path):
        key = (member.archive_index, _get_key(member.name))
        if _get_suffix(member.name) in IMAGE_SUFFIXES:
            samples.append(Sample(member.name, len(samples), member.is_link))
            entries.append((key, samples[-1]))
        elif _get_suffix(member.name) in _TEXT_SUFFIXES and not member.is_link:
            with add_error_context(f"{path}: {member.name}"):
                entries.append((key, _TextFile(member.name, decode_text(member.read_bytes()))))
    for group in _group_entries(entries):
        _assign_texts(group)
    caption_extensions = _select_caption_extensions(samples, role)
    for sample in samples:
        texts = [sample.texts.get(extension, "") for extension in caption_extensions]
        sample.captions = split_nonempty_lines(
            sample.texts.get("txt") or sample.texts.get("caption") or "\n".join(texts)
        )
    return samples


def _group_entries(entries: list[tuple[tuple[int, str], Sample | _TextFile]]) -> Iterator[_Group]:
    """Group by key. Members need not be adjacent, unless an image name is repeated within one archive."""
    runs_by_key: defaultdict[tuple[int, str], list[_Group]] = defaultdict(list)
    for key, run in groupby(entries, key=lambda entry: entry[0]):
        runs_by_key[key].append([entry for _, entry in run])
    for runs in runs_by_key.values():
        merged = [entry for run in runs for entry in run]
        if not _find_repeated_image(merged):
            yield merged
            continue
        for group in runs:
            if name := _find_repeated_image(group):
                raise ParseError(f"{name!r} occurs twice in one sample, so its caption is ambiguous")
            yield group


def _find_repeated_image(group: _Group) -> str | None:
    names: set[str] = set()
    for entry in group:
        if isinstance(entry, Sample):
            if entry.name in names:
                return entry.name
            names.add(entry.name)
    return None


def _assign_texts(group: _Group) -> None:
    """Give each text file to the image whose name or stem is its longest prefix, or else to the first image.

    So `cat.txt` describes `cat.png` and not `cat.mask.png`, and `cat.v2.txt` describes `cat.v2.png`.
    """
    samples = [entry for entry in group if isinstance(entry, Sample)]
    if not samples:
        return
    samples_by_prefix: defaultdict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        samples_by_prefix[sample.name].append(sample)
        samples_by_prefix[posixpath.splitext(sample.name)[0]].append(sample)
    samples_by_prefix.setdefault(_get_key(samples[0].name), samples[:1])
    for entry in group:
        if isinstance(entry, _TextFile):
            prefix = entry.name.rpartition(".")[0]
            while prefix not in samples_by_prefix:
                prefix = prefix.rpartition(".")[0]
            extension = entry.name[len(prefix) + 1 :].lower()
            if extension[0].isdigit():  # In `shot 10.03.txt`, 03 is part of another image's name.
                continue
            for sample in samples_by_prefix[prefix]:
                if prefix != sample.name or extension not in sample.texts:  # `1.txt` overrides `1.jpg.txt`.
                    sample.texts[extension] = entry.content


def _select_caption_extensions(samples: list[Sample], role: CaptionRole) -> list[str]:
    """Select among the extensions `FIELD.txt` as among the columns of a table.

    A field with any other name is selected only if it is the shard's only text.
    """
    extensions = sorted({extension for sample in samples for extension in sample.texts})
    candidates = [extension for extension in extensions if extension.endswith(".txt")]
    if len(extensions) == 1:
        return candidates
    field_names = tuple(extension.removesuffix(".txt") for extension in candidates)
    return [candidates[index] for index in find_columns(field_names, role).captions]


def _get_key(name: str) -> str:
    extension = posixpath.basename(name).partition(".")[2]
    return name.removesuffix(f".{extension}")


def _get_suffix(name: str) -> str:
    return posixpath.splitext(name)[1].lower()
