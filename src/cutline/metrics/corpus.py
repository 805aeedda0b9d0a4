"""Align the captions of one or more systems with their references, image by image."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cutline.data.readers import CaptionedImage, CaptionSet
from cutline.data.readers.captions import format_name_list
from cutline.data.readers.image_matching import match_images
from cutline.errors import CutlineError


@dataclass(frozen=True)
class AlignedCorpus:
    """The images that every system captioned, in the order of the first system."""

    image_names: list[str]  # as named by the first system
    references: CaptionSet
    captions: list[list[str]]  # indexed by system, then by image
    failed_names: list[str]  # images for which a system has an error instead of a caption
    notes: list[str]
    missing_names: list[str] = field(default_factory=list)  # references for which a system has no result


def align_corpus(systems: Sequence[CaptionSet], references: CaptionSet) -> AlignedCorpus:
    notes: list[str] = []
    results = [_match_results_to_references(system, references, notes) for system in systems]
    missing_names = [
        name for system_results in results for name in _list_missing_names(system_results, references)
    ]
    failed_names = [
        image.name for system_results in results for image in system_results.values() if not image.captions
    ]
    if failed_names:
        notes.append(f"Skipped images on which the captioner failed: {format_name_list(failed_names)}.")
    shared_names = [
        name
        for name in results[0]
        if all(name in system_results and system_results[name].captions for system_results in results)
    ]
    if not shared_names:
        raise CutlineError(f"No image has a caption in {' and '.join(system.source for system in systems)}.")

    references_by_name = {image.name: image for image in references.images}
    images = [references_by_name[name] for name in shared_names]
    blank_names = [image.name for image in images if not all(map(str.strip, image.captions))]
    if blank_names:
        notes.append(f"Empty references are ignored: {format_name_list(blank_names)}.")
        images = [replace(image, captions=list(filter(str.strip, image.captions))) for image in images]
    return AlignedCorpus(
        image_names=[results[0][name].name for name in shared_names],
        references=replace(references, images=images),
        captions=[[system_results[name].captions[0] for name in shared_names] for system_results in results],
        failed_names=failed_names,
        notes=notes,
        missing_names=missing_names,
    )


def _list_missing_names(results: dict[str, CaptionedImage], references: CaptionSet) -> list[str]:
    """Return the references that have no result, within the splits that the results cover."""
    splits = {image.split for image in references.images if image.name in results}
    return [image.name for image in references.images if image.name not in results and image.split in splits]


def _match_results_to_references(
    results: CaptionSet, references: CaptionSet, notes: list[str]
) -> dict[str, CaptionedImage]:
    """Return the results by the name of their reference image, and append warnings to `notes`.

    Raises `CutlineError` unless each result has references, and either exactly one caption or an error.
    """
    unknown_names = []
    matches = []
    for result, reference in zip(results.images, match_images(results, references), strict=True):
        if reference and any(map(str.strip, reference.captions)):
            matches.append((reference.name, result))
        elif result.file and result.file != result.name:
            unknown_names.append(f"{result.name} ({result.file})")
        else:
            unknown_names.append(result.name)
    caption_counts = Counter(name for name, result in matches for _ in result.captions)
    duplicate_names = [result.name for name, result in matches if caption_counts[name] > 1]
    uncaptioned_names = [result.name for result in results.images if not result.captions and not result.error]
    results_by_name = {
        name: result for name, result in matches if result.captions or not caption_counts[name]
    }

    missing_names = _list_missing_names(results_by_name, references)
    missing_message = (
        f"No caption for {len(missing_names):,} of the images in {references.source}: "
        f"{format_name_list(missing_names)}."
    )

    errors = []
    if unknown_names:
        errors.append(
            f"No references in {references.source}, whose first image is {references.images[0].name!r}, "
            f"for: {format_name_list(unknown_names)}."
        )
    if duplicate_names:
        errors.append(f"More than one caption for: {format_name_list(duplicate_names)}.")
    if uncaptioned_names:
        errors.append(f"No caption, not even an empty one, for: {format_name_list(uncaptioned_names)}.")
    if errors:
        if missing_names:
            errors.append(missing_message)
        raise CutlineError(f"{results.source}: {' '.join(errors)}")

    if missing_names:
        notes.append(f"{results.source}: {missing_message} They are not scored.")
    empty_names = [
        result.name
        for result in results_by_name.values()
        if result.captions and not result.captions[0].strip()
    ]
    if empty_names:
        notes.append(f"{results.source}: Empty captions score 0: {format_name_list(empty_names)}.")
    return results_by_name
