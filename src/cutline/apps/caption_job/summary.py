"""The notices that end a caption job."""

import shlex
from collections.abc import Iterator, Sequence

from cutline.apps.caption_job.job import CaptionJob

_MAX_LISTED_PATHS = 5


def list_notices(
    job: CaptionJob, paths: Sequence[str], prefix: str, extension: str, overwrites_captions: bool
) -> Iterator[str]:
    """Say what the job replaced or left, and which command changes that."""
    is_listable = len(paths) <= _MAX_LISTED_PATHS and "-" not in paths
    edit_command = f"cutline edit {shlex.join(paths) if is_listable else 'DIRECTORY'}"
    if job.replaced_person_count or (overwrites_captions and job.is_resumed):
        yield f"To get back the captions that --overwrite replaced: {edit_command} --undo --write"
    if job.unprefixed_count:
        options = ["--extension", extension] if extension != "txt" else []
        options += ["--prepend", prefix.strip(), "--write"]
        yield (
            f"The prefix is missing from {job.unprefixed_count} existing captions. "
            f"To add it: {edit_command} {shlex.join(options)}"
        )
    if job.report_file:
        for backup in job.report_file.backups:
            yield f"The earlier content of {job.report_file.file} is kept in {backup}"
        if row_count := job.report_file.count_other_rows():
            yield f"{job.report_file.file} keeps {row_count} rows for images that were not in this run"
