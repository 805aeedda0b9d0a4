"""`cutline alt-text`"""

import os
import re
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from cutline.cli import options as shared

if TYPE_CHECKING:
    from cutline.apps.alt_text.run import AltTextStatus, Diagnostic

_MAX_SOURCE_LENGTH = 100  # A data URL can fill many screens.
_CAPTIONING_PARAMETERS = ("max_chars", "models", "language", "page_language", "device", "precision")


def _validate_language_code(context: click.Context, option: click.Parameter, code: str) -> str:
    if code and not re.fullmatch(r"(?ai)[a-z]{2,3}([-_]\w+)*", code):
        raise click.BadParameter(f"{code!r} is not a language code, such as en or pt-BR.")
    return code


@click.command("alt-text", no_args_is_help=True)
@click.argument("paths", nargs=-1, required=True)
@click.option("--write", is_flag=True, help="Edit the files instead of printing a diff.")
@click.option("--check", is_flag=True, help="Only list the images that lack alt text, and fail if any do.")
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="The site's root. No image outside it is read.  [default: each directory, or each file's parent]",
)
@click.option(
    "--exclude",
    "exclude_patterns",
    multiple=True,
    metavar="GLOB",
    help="Skip the files and directories that match, such as '*.pdf' or 'drafts'. Repeatable.",
)
@click.option(
    "--max-chars",
    type=click.IntRange(min=10),
    default=125,
    metavar="N",
    help="Maximum length of an alt text, in characters.  [default: 125]",
)
@shared.create_model_option()
@click.option(
    "--language",
    default="",
    callback=_validate_language_code,
    metavar="CODE",
    help="The model's output language.  [default: en, if its vocabulary is English]",
)
@click.option(
    "--page-language",
    default="",
    callback=_validate_language_code,
    metavar="CODE",
    help="The language of pages that declare none.  [default: detected]",
)
@shared.device_option
@shared.precision_option
def alt_text(
    paths: tuple[str, ...],
    write: bool,
    check: bool,
    root: Path | None,
    exclude_patterns: tuple[str, ...],
    max_chars: int,
    models: tuple[str, ...],
    language: str,
    page_language: str,
    device: str,
    precision: str,
) -> None:
    """Fill in missing alt text in HTML and Markdown files, or in directories of them.

    Prints a diff unless --write is given. Exits with 1 if a page or an image failed, or if --check found an
    image with no alt text or a document that it cannot examine, and with 2 for wrong usage or unusable input.
    """
    from tqdm import tqdm

    from cutline.apps.alt_text.discovery import find_inputs
    from cutline.apps.alt_text.edits import create_unified_diff
    from cutline.apps.alt_text.languages import detect_model_language
    from cutline.apps.alt_text.length_limit import generate_alt_texts
    from cutline.apps.alt_text.run import AltTextJob, AltTextStatus, list_planned_images
    from cutline.metrics.language import is_english_code

    if write and check:
        raise click.UsageError("Choose either --write or --check.")
    if check:
        _reject_captioning_options(click.get_current_context())
    if language and models == ("default",) and not is_english_code(language):
        raise click.UsageError(f"--language {language} needs --model: the default model generates English.")
    inputs = find_inputs(paths, root, exclude_patterns)
    page_roots = inputs.page_roots
    if not page_roots and not (check and inputs.unexamined):
        qualifier = " that --exclude does not match" if inputs.excluded else ""
        raise click.UsageError(f"no HTML or Markdown files in {', '.join(paths)}{qualifier}")
    working_directory = Path.cwd()
    counts = Counter[AltTextStatus]()

    def report_diagnostic(diagnostic: "Diagnostic") -> None:
        counts[diagnostic.status] += 1
        if write or diagnostic.status is not AltTextStatus.FILLED:
            is_result = diagnostic.status in (AltTextStatus.FILLED, AltTextStatus.MISSING)
            stream = sys.stdout if is_result else sys.stderr
            tqdm.write(_format_diagnostic(diagnostic, working_directory), file=stream)

    job = AltTextJob(inputs, report_diagnostic)
    if check:
        job.check_pages()
        plan = []
    else:
        plan = job.create_edit_plan(lambda: language or detect_model_language(models), page_language)
    if plan:
        from cutline.pipelines.captioner import load

        images = list_planned_images(plan)
        captions = generate_alt_texts(load(models, device=device, precision=precision), images, max_chars)
        # Neither git nor patch applies a diff whose paths begin with "..".
        is_in_working_directory = all(page.file.is_relative_to(working_directory) for page, _ in plan)
        if is_in_working_directory:
            diff_root = working_directory
        else:
            diff_root = Path(os.path.commonpath([*page_roots, *page_roots.values()]))
        with tqdm(captions, total=len(images), unit="image", smoothing=0, disable=None, leave=False) as bar:
            for file, old_text, new_text in job.apply_edits(plan, bar, write):
                if not write:
                    diff = create_unified_diff(file.relative_to(diff_root), old_text, new_text)
                    with tqdm.external_write_mode():
                        click.echo(diff, nl=False)
        if not (write or is_in_working_directory):
            click.echo(f"The paths in the diff are relative to {click.format_filename(diff_root)}", err=True)

    is_incomplete_check = check and counts[AltTextStatus.NOT_EXAMINED] > 0
    if is_incomplete_check:
        click.echo("Anything not examined fails the check. To skip a path, use --exclude GLOB.", err=True)
    click.echo(_format_summary(counts, len(page_roots), len(inputs.excluded), write, check), err=True)
    sys.exit(1 if counts[AltTextStatus.FAILED] or counts[AltTextStatus.MISSING] or is_incomplete_check else 0)


def _format_summary(
    counts: Counter["AltTextStatus"], page_count: int, excluded_count: int, write: bool, check: bool
) -> str:
    from cutline.apps.alt_text.run import AltTextStatus

    if check:
        summary = f"{counts[AltTextStatus.MISSING]} {AltTextStatus.MISSING}"
    elif write:
        summary = f"{counts[AltTextStatus.FILLED]} {AltTextStatus.FILLED}"
    else:
        summary = f"{counts[AltTextStatus.FILLED]} to fill with --write"
    for status in (AltTextStatus.SKIPPED, AltTextStatus.NOT_EXAMINED, AltTextStatus.FAILED):
        if counts[status]:
            summary += f", {counts[status]} {status}"
    if excluded_count:
        summary += f", {excluded_count} excluded"
    noun = "page" if page_count == 1 else "pages"
    return f"{page_count} {noun}: {summary}"


def _reject_captioning_options(context: click.Context) -> None:
    for parameter in context.command.params:
        name = str(parameter.name)
        if (
            name in _CAPTIONING_PARAMETERS
            and context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        ):
            raise click.UsageError(f"{parameter.opts[0]} does not apply to --check, which loads no model.")


def _format_diagnostic(diagnostic: "Diagnostic", working_directory: Path) -> str:
    from cutline.data.writers.reports import escape_control_characters, to_bytes

    file = diagnostic.file
    if file.is_relative_to(working_directory):
        file = file.relative_to(working_directory)
    location = str(file)
    if diagnostic.missing_alt_text:
        source = diagnostic.missing_alt_text.source
        if len(source) > _MAX_SOURCE_LENGTH:
            source = source[:_MAX_SOURCE_LENGTH] + "..."
        location += f":{diagnostic.missing_alt_text.line}: {source}"
    line = ": ".join(filter(None, (location, diagnostic.status, diagnostic.message)))
    return to_bytes(escape_control_characters(line)).decode()
