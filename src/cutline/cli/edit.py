"""`cutline edit`"""

import sys

import click


@click.command(no_args_is_help=True)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True))
@click.option("--replace", nargs=2, multiple=True, metavar="OLD NEW", help="Replace whole words. Repeatable.")
@click.option("--prepend", default="", metavar="TEXT", help="Put this before each caption that lacks it.")
@click.option("--append", default="", metavar="TEXT", help="Put this after each caption that lacks it.")
@click.option("--undo", is_flag=True, help="Put back what the latest edit or caption run replaced.")
@click.option("--extension", default="txt", metavar="EXT", help="Text sidecar extension.  [default: txt]")
@click.option("--write", is_flag=True, help="Make the changes, instead of only showing them.")
def edit(
    paths: tuple[str, ...],
    replace: tuple[tuple[str, str], ...],
    prepend: str,
    append: str,
    undo: bool,
    extension: str,
    write: bool,
) -> None:
    """Change the captions that are stored beside images, or undo a change.

    Exits with 0 if every change can be made, 1 if some cannot, and 2 for wrong usage or unusable input.
    """
    from cutline.apps.caption_edit import CaptionEditor, TextEdit
    from cutline.data.file_listing import find_images
    from cutline.data.writers.reports import escape_control_characters
    from cutline.errors import CutlineError

    text_edit = TextEdit(replace, prepend.strip(), append.strip())
    if undo == (text_edit != TextEdit()):
        raise click.UsageError("Pass either --undo, or any of --replace, --prepend and --append.")
    if not all(old for old, _ in replace):
        raise click.UsageError("--replace needs a text to look for.")
    if not all(text.isprintable() for text in (prepend, append, *(new for _, new in replace))):
        raise click.UsageError("--replace, --prepend and --append take one line of text.")
    listing = find_images(paths)
    if not listing.roots:
        raise CutlineError(f"no images in {', '.join(paths)}")

    editor = CaptionEditor(listing, extension, dry_run=not write)
    change_count = 0
    error_count = 0
    for change in editor.undo_latest_run() if undo else editor.edit_captions(text_edit):
        if change.error or not change.file:
            error_count += 1
            click.echo(escape_control_characters(f"{change.image}: {change.error}"), err=True)
            continue
        change_count += 1
        lines = [f"{change.image} ({change.file.name})"]
        lines += [f"- {text}" for text in change.old_texts] + [f"+ {text}" for text in change.new_texts]
        click.echo("\n".join(map(escape_control_characters, lines)))
    if not change_count:
        click.echo("No caption was changed." if write else "No caption would change.", err=True)
    elif write:
        click.echo(f"{change_count} captions changed.", err=True)
    else:
        click.echo(f"{change_count} captions would change. Add --write to change them.", err=True)
    sys.exit(1 if error_count else 0)
