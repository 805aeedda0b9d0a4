"""Decide which images the model must see, and pass each caption to the caption store and the report."""

import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cutline.apps.caption_job.report_file import ReportFile, check_report_path
from cutline.apps.caption_job.report_stream import ReportStream
from cutline.data.caption import Caption
from cutline.data.caption_store.store import CaptionStore, rank_captions
from cutline.data.caption_store.stored_caption import StoredCaption
from cutline.data.caption_store.updates import (
    ReplacePolicy,
    add_prefix,
    select_discarded_keys,
    update_targets,
)
from cutline.data.file_listing import ImageListing, resolve_parent_path
from cutline.data.writers import create_result_writer, try_read_tags
from cutline.decoding.options import Options
from cutline.errors import CutlineError, ImageError
from cutline.storage.journal import Journal, JournalEntry, compute_file_digest
from cutline.utils.filesystem import (
    FileChangedError,
    compute_cache_key,
    compute_text_key,
    get_writable_cache_directory,
    lock_file,
)

if TYPE_CHECKING:
    from cutline.pipelines.captioner import Captioner

# Files that hold the whole run are rewritten after a batch, in at most this fraction of the run's time.
_MAX_SAVING_FRACTION = 0.01


@dataclass(slots=True)
class _ImagePlan:
    settings_key: str
    discarded_keys: frozenset[str] = frozenset()
    image_digest: str | None = None
    reused_caption: Caption | None = None
    """The model's caption from an earlier run."""
    has_caption: bool = False
    error: str | None = None

    @property
    def needs_model(self) -> bool:
        return not (self.reused_caption or self.has_caption or self.error)


class CaptionJob(ExitStack):
    """A context manager, which holds the lock on the report."""

    def __init__(
        self,
        listing: ImageListing,
        format_name: str | None = None,
        output: Path | None = None,
        target_formats: Sequence[str] = (),
        extension: str = "txt",
        prefix: str = "",
        policy: ReplacePolicy = ReplacePolicy.KEEP,
    ) -> None:
        """Check every destination, so that a mistake shows before a model is loaded or a file is written."""
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.replaced_person_count = 0
        self.unprefixed_count = 0
        self.is_resumed = False
        self.report_file: ReportFile | None = None
        self._stream: ReportStream | None = None
        self._journal: Journal | None = None
        self._images = listing.images
        self._prefix = prefix.strip()
        self._policy = policy
        self._next_save_time = 0.0

        self._store = CaptionStore(listing, target_formats, extension) if target_formats else None
        if self._store:
            self._store.prepare_targets(replaces_text=policy is not ReplacePolicy.KEEP)
            if output and self._store.is_target_path(output):
                raise CutlineError(f"{output}: --write needs this name, so the output must have another")
        self._open_report(format_name, output)
        if self._store and not self._journal:
            name = compute_cache_key(sorted(set(map(resolve_parent_path, set(listing.roots.values())))))
            self._journal = Journal(get_writable_cache_directory("runs") / name)

    def generate_captions(
        self, captioner: "Captioner", options: Options, batch_size: int | None = None
    ) -> Iterator[Caption]:
        """Yield each image's caption, in order, once it is written."""
        self._start_journal()
        settings_key = compute_text_key(f"({captioner.fingerprint!r}, {options.serialize()})")
        plans = {}
        for image in self._images:
            image_settings_key = settings_key
            if options.keywords == "xmp":
                image_settings_key = compute_cache_key((settings_key, try_read_tags(image)))
            plans[image] = self._plan_image(image, image_settings_key)
        batches = captioner.iter_caption_batches(self._iter_model_inputs(plans), options, batch_size)
        generated_captions = self._save_between_batches(batches)
        try:
            for image, plan in plans.items():
                generated_caption = next(generated_captions) if plan.needs_model else plan.reused_caption
                yield self._finish_image(image, plan, generated_caption)
        except KeyboardInterrupt:
            self._save_outputs()
            raise
        self._save_outputs()
        if self._stream:
            self._stream.close()
        if self._journal and self.report_file:
            self._journal.finish_run()
        elif self._journal:
            self._journal.delete_file()

    def _open_report(self, format_name: str | None, output: Path | None) -> None:
        report = create_result_writer(format_name, output)
        if output is None or output in (Path("-"), Path("/dev/stdout")):
            self._stream = ReportStream(sys.stdout.buffer, report)
        elif output.is_char_device() or output.is_fifo():
            self._stream = ReportStream(self.enter_context(output.open("wb")), report)
        else:
            check_report_path(output)
            with ExitStack() as stack:
                stack.enter_context(lock_file(output, timeout=0))
                overwrite = self._policy is ReplacePolicy.OVERWRITE
                self.report_file = ReportFile(output, report, self._images, overwrite, bool(self._store))
                self._journal = self.report_file.journal
                self.push(stack.pop_all())

    def _start_journal(self) -> None:
        """A killed run resumes under its own id, so that one undo covers both parts."""
        if not self._journal:
            return
        policy = self._policy.name.lower()
        earlier_run = self._journal.run
        has_started = bool(earlier_run or self._journal.entries) and not self._journal.finished
        self.is_resumed = has_started and earlier_run.get("policy", policy) == policy
        if self._policy is not ReplacePolicy.KEEP and not self.is_resumed:
            self._journal.expire_entries(keep_rows=self._policy is ReplacePolicy.REGENERATE)
        if self._store and self.is_resumed:
            self._store.run_id = earlier_run.get("id") or self._store.run_id
        self._journal.start_run(self._store.run_id if self._store else "", policy)

    def _plan_image(self, image: Path, settings_key: str) -> _ImagePlan:
        plan = _ImagePlan(settings_key)
        if self._journal and (entry := self._journal.find_reusable_entry(image, settings_key)):
            plan.reused_caption = replace(entry.caption, file=image)
            plan.image_digest = entry.image_digest
        if self._store and os.path.isfile(image):  # noqa: PTH113 - this never raises
            try:
                locations = self._store.read_locations(image)
                plan.discarded_keys = select_discarded_keys(locations, self._policy)
                plan.has_caption = not plan.discarded_keys and bool(rank_captions(locations))
            except (ImageError, OSError) as error:
                plan.error = _describe_error(error)
        return plan

    def _iter_model_inputs(self, plans: dict[Path, _ImagePlan]) -> Iterator[Path]:
        for image, plan in plans.items():
            if plan.needs_model:
                if self._journal:  # Before the image is read, so that any later change invalidates the entry.
                    plan.image_digest = compute_file_digest(image)
                yield image

    def _finish_image(self, image: Path, plan: _ImagePlan, generated_caption: Caption | None) -> Caption:
        entry = JournalEntry(Caption(file=image, error=plan.error), plan.image_digest, None)
        outcome = "captioned" if plan.needs_model else "done by an earlier run"
        if generated_caption and not plan.error:
            settings_key = None if generated_caption.error else plan.settings_key
            entry = JournalEntry(generated_caption, plan.image_digest, settings_key)
        if self._store and not entry.caption.error:
            try:
                existing = self._update_store(self._store, image, plan, generated_caption)
            except (ImageError, OSError, FileChangedError) as error:
                failure = Caption(file=image, error=_describe_error(error))
                entry = JournalEntry(failure, plan.image_digest, None)
            else:
                if existing:
                    entry = JournalEntry(Caption("\n".join(existing.texts), file=image), None, None)
                    outcome = "already had a caption"
        self._record_result(image, entry, outcome)
        return entry.caption

    def _record_result(self, image: Path, entry: JournalEntry, outcome: str) -> None:
        if entry.caption.error:
            outcome = "failed"
        elif entry.caption.cut_off:
            outcome = "cut off"
        self.counts[outcome] += 1
        if self._journal and (self.report_file or entry.settings):
            previous_entry = self._journal.entries.get(resolve_parent_path(image))
            if not _should_keep_previous_row(previous_entry, entry):
                self._journal.record_entry(image, entry)
        if self._stream:
            self._stream.add_row(entry.caption)

    def _update_store(
        self, store: CaptionStore, image: Path, plan: _ImagePlan, generated_caption: Caption | None
    ) -> StoredCaption | None:
        """Write the image's existing caption, or else `generated_caption`, to each target that lacks one.

        Return the existing caption if it was kept and differs from `generated_caption`, and otherwise None.
        """
        arguments = (
            generated_caption.text if generated_caption else None,
            self._prefix,
            self._policy,
            plan.discarded_keys,
        )
        try:
            result = update_targets(store, image, *arguments)
        except FileChangedError:  # A person saved a sidecar at that moment.
            result = update_targets(store, image, *arguments)
        self.replaced_person_count += result.replaced_person_text
        self.unprefixed_count += result.lacks_prefix
        if generated_caption and result.existing:
            written_texts = result.existing.format_texts([add_prefix(generated_caption.text, self._prefix)])
            return None if written_texts == result.existing.texts else result.existing
        return result.existing

    def _save_between_batches(self, batches: Iterable[list[Caption]]) -> Iterator[Caption]:
        for batch in batches:
            yield from batch
            if time.monotonic() >= self._next_save_time:
                # On Windows, a reader may have the file open. Only the final save raises.
                with suppress(PermissionError):
                    self._save_outputs()

    def _save_outputs(self) -> None:
        start_time = time.monotonic()
        if self._store:
            self._store.save_changes()
        if self.report_file:
            self.report_file.save_changes()
        self._next_save_time = start_time + (time.monotonic() - start_time) / _MAX_SAVING_FRACTION


def _should_keep_previous_row(previous_entry: JournalEntry | None, entry: JournalEntry) -> bool:
    """Return whether `entry` is an error, `previous_entry` is not, and no digest shows a changed image."""
    if not (previous_entry and entry.caption.error) or previous_entry.caption.error:
        return False
    return (
        not (previous_entry.image_digest and entry.image_digest)
        or previous_entry.image_digest == entry.image_digest
    )


def _describe_error(error: ImageError | OSError | FileChangedError) -> str:
    if isinstance(error, OSError):
        return f"its caption cannot be stored in {error.filename}: {error.strerror}"
    return error.reason if isinstance(error, ImageError) else str(error)
