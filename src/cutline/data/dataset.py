"""Read a dataset of images and captions in any supported layout."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cutline.data.file_listing import find_images
from cutline.data.image_storage import ImageFile, StoredImage, compute_digest
from cutline.data.images import load_image, normalize_box
from cutline.data.readers import CaptionedImage, CaptionSet, CaptionSource, read_captions
from cutline.data.readers.caption_files import locate_images
from cutline.data.readers.discovery import CaptionsNotFoundError, find_captions
from cutline.data.readers.flickr import read_split_lists
from cutline.data.readers.image_matching import match_images
from cutline.data.readers.json_formats import parse_json
from cutline.data.readers.text_io import TABLE_SUFFIXES, add_error_context, read_text
from cutline.data.readers.visual_genome import read_id_lists
from cutline.errors import CutlineError, ImageError
from cutline.text.sentences import has_words

StrPath = str | os.PathLike[str]


@dataclass(slots=True)
class Example:
    name: str
    image: StoredImage
    digest: bytes
    captions: list[str]
    split: str | None
    boxes: Sequence[tuple[float, ...]] = ()
    """For region captions, each caption's normalized (left, top, right, bottom)."""
    id: str | None = None


@dataclass(frozen=True)
class StyleCorpus:
    source: str
    sentences: list[str]
    paired_examples: list[Example]
    """The training images that have a caption among `sentences`."""


@dataclass
class Dataset:
    source: str
    """The caption file or directory, for messages."""
    examples: list[Example] = field(default_factory=list)
    image_errors: list[ImageError] = field(default_factory=list)
    uncaptioned_names: list[str] = field(default_factory=list)

    def get_split(self, split: str | None) -> list[Example]:
        return [example for example in self.examples if example.split == split]

    def exclude_images(self, reasons: Mapping[bytes, str]) -> None:
        """Move the examples whose digest is a key of `reasons` to `image_errors`."""
        self.image_errors += [
            ImageError(example.name, reasons[example.digest])
            for example in self.examples
            if example.digest in reasons
        ]
        self.examples = [example for example in self.examples if example.digest not in reasons]


def read_dataset(
    data: CaptionSource,
    image_directory: StrPath | None = None,
    splits_path: StrPath | None = None,
    include_uncaptioned: bool = False,
) -> Dataset:
    """Return the examples of a dataset, and the images that are unreadable or have no caption.

    Args:
        data: A caption file, a dataset directory, or captions as dicts and lists.
        image_directory: The directory of the images, if they are not next to the captions.
        splits_path: A file or directory whose splits override those of `data`.
        include_uncaptioned: If True, images without a caption also become examples.
    """
    directory = None if image_directory is None else Path(image_directory)
    if directory and not directory.is_dir():
        raise CutlineError(f"{directory}: no such image directory")
    split_directories = []
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        caption_sets = _read_caption_sets(path, include_uncaptioned)
        split_directories.append(path if path.is_dir() else path.parent)
    else:
        path = Path()
        caption_sets = [read_captions(data)]
    if directory:
        split_directories += [directory, directory.resolve().parent]

    source = caption_sets[0].source if len(caption_sets) == 1 else str(path)
    images = [image for caption_set in caption_sets for image in caption_set.images]
    _assign_splits(CaptionSet(source, images), splits_path, split_directories)

    dataset = Dataset(source)
    listed_names = set()
    embedded_examples: dict[tuple[bytes, str | None], Example] = {}
    for caption_set in caption_sets:
        for image, name, stored_image in _resolve_stored_images(caption_set, path, directory):
            listed_names.add(name)
            if image.error and not image.captions:
                dataset.image_errors.append(ImageError(name, image.error))
                continue
            captions = list(filter(has_words, image.captions))
            if not (captions or include_uncaptioned):
                dataset.uncaptioned_names.append(name)
                continue
            split = "train" if image.split == "restval" else image.split
            try:
                content = stored_image.read_bytes()
                example = Example(name, stored_image, compute_digest(content), captions, split, id=image.id)
                if image.boxes:
                    example.captions, example.boxes = _extract_regions(image, name, content)
            except ImageError as error:
                dataset.image_errors.append(error)
                continue
            if image.stored_image:
                # A shard with one row per caption embeds a copy of the image in each row.
                first_example = embedded_examples.setdefault((example.digest, split), example)
                if first_example is not example:
                    first_example.captions += captions
                    continue
            dataset.examples.append(example)
    if caption_sets[0].source == str(path) and path.is_dir():
        dataset.uncaptioned_names += [
            str(file) for file in find_images([path]).images if str(file) not in listed_names
        ]
    return dataset


def _assign_splits(captions: CaptionSet, splits_path: StrPath | None, directories: Sequence[Path]) -> None:
    """Set splits from `splits_path`, or if no image has a split, from the split lists in `directories`."""
    if splits_path is not None:
        if not _copy_splits(captions, _read_splits(Path(splits_path))):
            raise CutlineError(f"{splits_path}: it gives no split for any image of {captions.source}.")
    elif not any(image.split for image in captions.images):
        for directory in directories:
            splits = read_split_lists(directory, allow_generic_names=True)
            if _copy_splits(captions, _splits_to_caption_set(splits, directory)):
                break


def _extract_regions(
    image: CaptionedImage, name: str, content: bytes
) -> tuple[list[str], list[tuple[float, ...]]]:
    """Return the region captions and their normalized boxes.

    Visual Genome has boxes that extend past the image, which are clipped, and boxes outside it, which are
    dropped.
    """
    try:
        size = load_image(content).size
    except ImageError as error:
        raise ImageError(name, error.reason) from error
    regions = zip(image.captions, (normalize_box(box, size) for box in image.boxes), strict=True)
    valid_regions = [(text, box) for text, box in regions if box and has_words(text)]
    if not valid_regions:
        raise ImageError(name, f"none of its boxes lies within its {size[0]}x{size[1]} pixels")
    return [text for text, _ in valid_regions], [box for _, box in valid_regions]


def _read_caption_sets(path: Path, include_uncaptioned: bool = False) -> list[CaptionSet]:
    if not path.is_dir():
        return [read_captions(path)]
    files = []
    if include_uncaptioned:
        files = [file.relative_to(path).as_posix() for file in find_images([path]).images]
    try:
        caption_sets = find_captions(path, lenient=True)
    except CaptionsNotFoundError:
        if not files:
            raise
        caption_sets = [CaptionSet(str(path), [])]
    if caption_sets[0].source == str(path):  # No caption file lists the directory's images.
        listed_files = {image.file for image in caption_sets[0].images}
        caption_sets[0].images.extend(CaptionedImage(file=file) for file in files if file not in listed_files)
    return caption_sets


def _resolve_stored_images(
    captions: CaptionSet, data: Path, image_directory: Path | None
) -> Iterator[tuple[CaptionedImage, str, StoredImage]]:
    if any(image.stored_image for image in captions.images):
        if image_directory:
            raise CutlineError(
                f"{captions.source} contains its images, so `images={image_directory}` would be unused"
            )
        yield from (
            (image, image.name, image.stored_image) for image in captions.images if image.stored_image
        )
        return
    paths = locate_images(captions, data, image_directory)
    for image, path in zip(captions.images, paths, strict=True):
        yield image, str(path), ImageFile(path)


def _read_splits(path: Path) -> CaptionSet:
    json_files = []
    if path.is_dir():
        json_files = sorted(path.glob("*_split.json"))
    elif path.suffix.lower() == ".json":
        json_files = [path]
    with add_error_context(str(path)):
        images = [image for file in json_files for image in read_id_lists(file, parse_json(read_text(file)))]
        if images:
            return CaptionSet(str(path), images)
    if path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir():
        return read_captions(path, "splits")
    with suppress(CutlineError):  # A table with only image and split columns.
        table = [] if path.is_dir() else read_captions(path, "splits").images
        if any(image.split for image in table):
            return CaptionSet(str(path), table)
    if splits := read_split_lists(path, allow_generic_names=True):
        return _splits_to_caption_set(splits, path)
    if path.suffix.lower() == ".txt" and read_text(path).strip():
        raise CutlineError(
            f"{path}: it gives no split. Name a list of images train.txt, val.txt or test.txt."
        )
    return CaptionSet(
        str(path), [image for caption_set in _read_caption_sets(path) for image in caption_set.images]
    )


def _splits_to_caption_set(splits: Mapping[str, str | None], source: Path) -> CaptionSet:
    return CaptionSet(str(source), [CaptionedImage(file=name, split=split) for name, split in splits.items()])


def _copy_splits(captions: CaptionSet, source: CaptionSet) -> bool:
    """Set each image's split to that of its match in `source`. Return whether any split was set."""
    splits = [match.split if match else None for match in match_images(captions, source)]
    for image, split in zip(captions.images, splits, strict=True):
        image.split = split
    return any(splits)
