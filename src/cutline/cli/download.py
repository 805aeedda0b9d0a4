"""`cutline download`"""

from pathlib import Path

import click


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option(
    "--extras",
    is_flag=True,
    help="Also download SigLIP and DETR, for train, search, match, --rerank siglip, --regions, --paragraph "
    "and --keywords auto.",
)
def download(models: tuple[str, ...], extras: bool) -> None:
    """Download the files that each MODEL needs for offline use, and print the directories.

    MODEL is `default` (if none is given), `siglip`, a trained model's directory, or a hub name with an
    optional @REVISION. Corrupt files in the hub cache are downloaded again.
    """
    from cutline.data.writers.reports import escape_control_characters, to_bytes
    from cutline.encoders.object_detector import DEFAULT_DETECTOR
    from cutline.pipelines.model_loading import resolve_model_alias
    from cutline.storage.hub import download_model

    arguments = list(models or ["default"])
    if extras:
        arguments += ["siglip", DEFAULT_DETECTOR]
    for argument in dict.fromkeys(arguments):
        name, revision = _split_revision(argument)
        for directory in download_model(str(resolve_model_alias(name)), revision):
            click.echo(to_bytes(escape_control_characters(str(directory)) + "\n"), nl=False)


def _split_revision(argument: str) -> tuple[str, str | None]:
    if Path(argument).exists():
        return argument, None
    name, _, revision = argument.partition("@")
    if revision and Path(name).is_dir():
        raise click.UsageError(f"{argument}: {name} is a directory, and @REVISION applies only to hub models")
    return name, revision or None
