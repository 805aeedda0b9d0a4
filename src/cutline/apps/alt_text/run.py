"""Find missing alt text, caption each image once, and edit each page as soon as its captions are ready."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path

from cutline.apps.alt_text import edits
from cutline.apps.alt_text.discovery import PageInputs
from cutline.apps.alt_text.languages import describe_language_mismatch
from cutline.apps.alt_text.page import DECORATIVE_REASON, MissingAltText, Page, encode_page_text, is_markdown
from cutline.apps.alt_text.site import (
    SkipImage,
    find_embedded_file,
    index_files_by_name,
    resolve_image_file,
    resolve_real_path,
)
from cutline.data.caption import Caption
from cutline.data.images import load_image
from cutline.errors import CutlineError, ImageError
from cutline.utils.filesystem import write_atomically

_MAX_SPACER_SIZE = 2  # pixels


class AltTextStatus(StrEnum):
    FILLED = "filled"
    MISSING = "missing alt text"
    SKIPPED = "skipped"
    NOT_EXAMINED = "not examined"
    FAILED = "failed"


@dataclass(frozen=True)
class Diagnostic:
    """The result for one image or, if `missing_alt_text` is None, for a page."""

    status: AltTextStatus
    file: Path
    missing_alt_text: MissingAltText | None = None
    message: str = ""


EditPlan = list[tuple[Page, dict[MissingAltText, Path]]]
"""The pages to edit, each with the image file of every missing alt text to fill."""


class AltTextJob:
    def __init__(self, inputs: PageInputs, on_diagnostic: Callable[[Diagnostic], None]) -> None:
        self._page_roots = inputs.page_roots
        self._unexamined = inputs.unexamined
        self._on_diagnostic = on_diagnostic
        self._get_file_index = cache(index_files_by_name)

    def check_pages(self) -> None:
        """Report every missing alt text, without reading any image."""
        for page in self._iter_pages():
            for missing_alt in page.missing_alt_texts:
                is_decorative = missing_alt.skip_reason == DECORATIVE_REASON
                status = AltTextStatus.SKIPPED if is_decorative else AltTextStatus.MISSING
                self._on_diagnostic(Diagnostic(status, page.file, missing_alt, missing_alt.skip_reason))

    def create_edit_plan(self, get_model_language: Callable[[], str], page_language: str = "") -> EditPlan:
        """Return the missing alt texts that a caption can fill, and report the others.

        `get_model_language` is called at most once, and only if an image file is found. `page_language`
        applies to the pages that declare no language.
        """
        get_model_language = cache(get_model_language)
        find_image_problem = cache(_find_image_problem)
        plan = []
        for page in self._iter_pages():
            images = {}
            for missing_alt in page.missing_alt_texts:
                image = self._resolve_image(page, missing_alt)
                if image is None:
                    continue
                mismatch = describe_language_mismatch(
                    get_model_language(), missing_alt.language or page_language, page.text_sample
                )
                problem = (AltTextStatus.SKIPPED, mismatch) if mismatch else find_image_problem(image)
                if problem:
                    status, message = problem
                    self._on_diagnostic(Diagnostic(status, page.file, missing_alt, message))
                else:
                    images[missing_alt] = image
            if images:
                plan.append((page, images))
        return plan

    def apply_edits(
        self, plan: EditPlan, captions: Iterable[Caption], write: bool
    ) -> Iterator[tuple[Path, str, str]]:
        """Yield (file, old text, new text) for each edited page, and save the page if `write` is True.

        `captions` has one item for each of `list_planned_images(plan)`, and is consumed lazily.
        """
        caption_iterator = iter(captions)
        captions_by_image: dict[Path, Caption] = {}
        for page, images in plan:
            alt_texts = {}
            for missing_alt, image in images.items():
                if image not in captions_by_image:
                    captions_by_image[image] = next(caption_iterator)
                caption = captions_by_image[image]
                if caption.error:
                    self._on_diagnostic(
                        Diagnostic(AltTextStatus.FAILED, page.file, missing_alt, caption.error)
                    )
                else:
                    alt_texts[missing_alt] = caption.text
            if not alt_texts:
                continue
            old_and_new_text = self._edit_page(page, alt_texts, write)
            if old_and_new_text:
                yield page.file, *old_and_new_text

    def _iter_pages(self) -> Iterator[Page]:
        for path, reason in self._unexamined.items():
            self._on_diagnostic(Diagnostic(AltTextStatus.NOT_EXAMINED, path, message=reason))
        for file, root in self._page_roots.items():
            if not resolve_real_path(file).is_relative_to(root):
                reason = "a symbolic link to a page outside the site's root, which --root sets"
                self._on_diagnostic(Diagnostic(AltTextStatus.NOT_EXAMINED, file, message=reason))
                continue
            try:
                page = Page.from_file(file)
            except (CutlineError, OSError, ValueError) as error:
                self._on_diagnostic(Diagnostic(AltTextStatus.FAILED, file, message=_format_error(error)))
                continue
            for image in page.unparsed_images:
                self._on_diagnostic(Diagnostic(AltTextStatus.NOT_EXAMINED, file, image, image.skip_reason))
            yield page

    def _resolve_image(self, page: Page, missing_alt_text: MissingAltText) -> Path | None:
        """Return the image's file, or report why it is skipped or missing and return None."""
        try:
            if missing_alt_text.skip_reason:
                raise SkipImage(missing_alt_text.skip_reason)
            root = self._page_roots[page.file]
            if missing_alt_text.syntax.is_wiki_embed:
                return find_embedded_file(missing_alt_text.source, page, root, self._get_file_index(root))
            return resolve_image_file(missing_alt_text.source, page, root)
        except (SkipImage, CutlineError, OSError, ValueError) as error:
            status = AltTextStatus.SKIPPED if isinstance(error, SkipImage) else AltTextStatus.FAILED
            self._on_diagnostic(Diagnostic(status, page.file, missing_alt_text, _format_error(error)))
            return None

    def _edit_page(
        self, page: Page, alt_texts: Mapping[MissingAltText, str], write: bool
    ) -> tuple[str, str] | None:
        """Return the page's old and new text, or report the failure and return None."""
        try:
            old_text = page.read_text()
            new_text = edits.insert_alt_texts(old_text, alt_texts, is_markdown(page.file))
            if write:
                write_atomically(
                    page.file, encode_page_text(new_text), expected_content=encode_page_text(old_text)
                )
        except (CutlineError, OSError) as error:
            self._on_diagnostic(Diagnostic(AltTextStatus.FAILED, page.file, message=_format_error(error)))
            return None
        for missing_alt, alt_text in alt_texts.items():
            self._on_diagnostic(Diagnostic(AltTextStatus.FILLED, page.file, missing_alt, alt_text))
        return old_text, new_text


def list_planned_images(plan: EditPlan) -> list[Path]:
    """Return the distinct image files of `plan`, in the order in which `apply_edits` needs them."""
    return list(dict.fromkeys(image for _, images in plan for image in images.values()))


def _find_image_problem(image: Path) -> tuple[AltTextStatus, str] | None:
    """Return the status and message of an unreadable image or a spacer, or None.

    This runs before the model is loaded, so that a run with no usable image loads none.
    """
    try:
        shortest_side = min(load_image(image, 8 * _MAX_SPACER_SIZE).size)
    except ImageError as error:
        return AltTextStatus.FAILED, error.reason
    if shortest_side <= _MAX_SPACER_SIZE:
        return AltTextStatus.SKIPPED, 'a spacer or a rule, which needs alt=""'
    return None


def _format_error(error: Exception) -> str:
    return (getattr(error, "strerror", None) or "").lower() or str(error)
