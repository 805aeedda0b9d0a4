"""Build a study: sample its images, and create an item for each question and caption."""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

from cutline.apps.human_eval import store
from cutline.apps.human_eval.normalization import normalize_typography
from cutline.apps.human_eval.questions import PAIRWISE_QUESTION, QUESTIONS
from cutline.apps.preview import create_jpeg_thumbnail
from cutline.data.image_storage import ImageFile, StoredImage
from cutline.data.readers import CaptionSet, read_captions
from cutline.data.readers.image_matching import match_images
from cutline.data.readers.path_resolution import resolve_image_paths
from cutline.errors import CutlineError, ImageError
from cutline.metrics.comparison import assign_system_names
from cutline.metrics.corpus import AlignedCorpus, align_corpus

HUMAN_SYSTEM_NAME = "people"
_MAX_IMAGE_SIDE = 1024


@dataclass
class StudyInfo:
    systems: list[str]
    available_image_count: int  # Images that have a caption from every system.
    skipped_images: list[str]  # Each is "image: reason".
    unreferenced_images: list[str]  # Images of the results that have no reference.
    image_count: int = 0
    item_count: int = 0


def build_study(
    output_path: Path,
    results: Sequence[Path],
    references: Path,
    *,
    images: Path | None = None,
    questions: Collection[str] = tuple(QUESTIONS),
    sample: int = 100,
    raters: int = 3,
    seed: int = 0,
) -> StudyInfo:
    """Write a study to `output_path`, with up to `sample` images and `raters` answers required per item.

    An unreadable image is listed in `skipped_images` of the result, and another is sampled.
    """
    if output_path.exists():
        raise CutlineError(f"{output_path}: this file already exists, and a study never replaces a file.")
    if not output_path.parent.is_dir():
        raise CutlineError(f"{output_path.parent}: no such directory")
    database_paths = [path for path in (*results, references) if path.is_file() and store.is_database(path)]
    if database_paths:
        raise CutlineError(f"{database_paths[0]}: this is a database, but a caption file is expected.")
    systems = assign_system_names(results)
    if HUMAN_SYSTEM_NAME in systems:
        raise CutlineError(
            f"{systems[HUMAN_SYSTEM_NAME]}: the system name {HUMAN_SYSTEM_NAME!r} is reserved for the "
            "references. Rename this file."
        )
    result_sets = [read_captions(path, "results") for path in results]
    reference_set = read_captions(references)
    result_sets, unreferenced_images = _drop_unreferenced_images(result_sets, reference_set)
    corpus = align_corpus(result_sets, reference_set)
    info = StudyInfo(
        systems=[*systems, HUMAN_SYSTEM_NAME],
        available_image_count=len(corpus.image_names),
        skipped_images=[f"{name}: the captioner failed on it" for name in corpus.failed_names],
        unreferenced_images=unreferenced_images,
    )
    rng = random.Random(seed)

    def iter_study_images() -> Iterator[store.StudyImage]:
        stored_images = _resolve_stored_images(corpus, references, images)
        for index in rng.sample(range(info.available_image_count), info.available_image_count):
            image = corpus.references.images[index]
            try:
                jpeg = create_jpeg_thumbnail(stored_images[index].read_bytes(), _MAX_IMAGE_SIDE)
            except ImageError as error:
                info.skipped_images.append(f"{image.file or image.name}: {error.reason}")
                continue
            system_captions = [captions[index] for captions in corpus.captions]
            items = list(_create_items(system_captions, image.captions, questions, rng))
            info.image_count += 1
            info.item_count += len(items)
            yield store.StudyImage(image.name, jpeg, items)
        if not info.image_count:
            raise CutlineError(f"{references}: none of its images can be read. {info.skipped_images[-1]}")

    store.create_database(output_path, info.systems, islice(iter_study_images(), sample), raters)
    return info


def _drop_unreferenced_images(
    result_sets: Sequence[CaptionSet], references: CaptionSet
) -> tuple[list[CaptionSet], list[str]]:
    """Return `result_sets` without the images that have no reference, and the names of those images."""
    filtered_sets = []
    dropped_names = []
    for result_set in result_sets:
        kept_images = []
        for image, reference in zip(result_set.images, match_images(result_set, references), strict=True):
            if reference and any(map(str.strip, reference.captions)):
                kept_images.append(image)
            else:
                dropped_names.append(image.name)
        # `align_corpus` reports a file that matches nothing. Unnamed images match by index, so they stay.
        if kept_images and not result_set.is_positional:
            result_set = replace(result_set, images=kept_images)
        filtered_sets.append(result_set)
    return filtered_sets, list(dict.fromkeys(dropped_names))


def _create_items(
    system_captions: Sequence[str], references: Sequence[str], questions: Collection[str], rng: random.Random
) -> Iterator[store.StudyItem]:
    """Yield one image's items. One random reference is rated as the last system. The others form pairs."""
    shuffled_references = list(dict.fromkeys(map(normalize_typography, references)))
    rng.shuffle(shuffled_references)
    rated_reference, *other_references = shuffled_references
    human_system_id = len(system_captions)
    # Identical captions share an item, since a repeated caption would be recognized as a machine's.
    system_ids_by_caption: dict[str, list[int]] = {}
    for system_id, caption in enumerate([*map(normalize_typography, system_captions), rated_reference]):
        system_ids_by_caption.setdefault(caption, []).append(system_id)

    for question_name in dict.fromkeys(questions):
        question = QUESTIONS[question_name]
        pair_references = cycle(other_references or [rated_reference])
        for (caption, system_ids), reference in zip(
            system_ids_by_caption.items(), pair_references, strict=False
        ):
            if question is not PAIRWISE_QUESTION:
                yield store.StudyItem(question, caption, None, system_ids)
                continue
            if not other_references:  # An image's only reference is not paired with itself.
                system_ids = [system_id for system_id in system_ids if system_id != human_system_id]
            if system_ids:
                yield store.StudyItem(question, caption, reference, system_ids)


def _resolve_stored_images(
    corpus: AlignedCorpus, references_path: Path, image_directory: Path | None
) -> list[StoredImage]:
    """Return one image for each of `corpus.references.images`: its embedded data, or else its file."""
    images = corpus.references.images
    if not any(image.stored_image for image in images):
        return [
            ImageFile(path)
            for path in resolve_image_paths(corpus.references, references_path, image_directory)
        ]
    if image_directory and all(image.stored_image for image in images):
        raise CutlineError(f"`images` does not apply: {references_path} contains its images.")
    directory = image_directory or references_path.parent
    return [image.stored_image or ImageFile(directory / (image.file or image.name)) for image in images]
