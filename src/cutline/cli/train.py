"""`cutline train`"""

import re
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from cutline.cli import options
from cutline.training.config import Recipe, read_toml

_FLAG_PATTERN = re.compile(r"--[a-z][a-z-]*(?==|$)")
_REWARD_FILE_PATTERN = re.compile(r"[^\s,*=][^,*=]*(?=:)")  # The FILE.py of FILE.py:FUNCTION.
_PATH_SETTINGS = ("out", "images", "splits", "text", "source")
_MODEL_SETTINGS = ("start", "encoder", "matcher")


class _DynamicOptionsCommand(click.Command):
    """Accepts any flag: a method's settings are known only after its module is imported."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        declared_flags = {flag for parameter in self.get_params(ctx) for flag in parameter.opts} | {"--data"}
        method_flags = {match[0] for match in map(_FLAG_PATTERN.match, args) if match} - declared_flags
        ctx.meta[__name__] = [
            click.Option([flag], hidden=True, is_flag=False, flag_value="") for flag in sorted(method_flags)
        ]
        return super().parse_args(ctx, args)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *ctx.meta.get(__name__, [])]


@click.command(cls=_DynamicOptionsCommand, no_args_is_help=True)
@click.argument("data", type=Path, required=False)
@click.option("--out", type=Path, metavar="DIR", help="The output directory for the model.  [required]")
@click.option("--method", metavar="NAME", help="One of `cutline methods`.  [default: transformer]")
@options.images_option
@options.splits_option
@click.option("--encoder", metavar="NAME|DIR", help="SigLIP, DINOv2, ViT, ResNet or DETR.  [default: SigLIP]")
@click.option("--from", "start", metavar="MODEL", help="Fine-tune a trained model, or `default`.")
@click.option("--style", multiple=True, metavar="NAME=FILE", help="Learn a style from sentences. Repeatable.")
@click.option("--text", type=Path, metavar="FILE", help="Unpaired sentences or poems.")
@click.option("--source", type=Path, metavar="DATA", help="The dataset that the --from model was trained on.")
@click.option("--config", type=Path, metavar="FILE", help="A TOML file with any of these flags as keys.")
@options.device_option
@options.precision_option
def train(data: Path | None, config: Path | None, **flags: Any) -> None:
    """Train a captioner on captioned images. Run the same command again to resume.

    DATA is a directory of images with captions, a dataset directory, or a caption file. Each method has its
    own defaults and additional settings, which `cutline methods NAME` lists.
    """
    get_source = click.get_current_context().get_parameter_source
    overrides = {
        name: value for name, value in flags.items() if get_source(name) is ParameterSource.COMMANDLINE
    }
    arguments = _read_config_file(config) if config else {}
    # The length of a run is set either in steps or in epochs, and a flag replaces the file's choice.
    if any(_is_epoch_setting(name, value) for name, value in overrides.items()):
        arguments.pop("steps", None)
    if "steps" in overrides:
        arguments = {name: value for name, value in arguments.items() if not _is_epoch_setting(name, value)}
    if "style" in overrides:
        overrides["style"] = _parse_style_flags(overrides["style"])
    arguments |= overrides
    if not arguments.get("out"):
        raise click.UsageError("--out is required: it names the output directory for the model.")
    if "data" in arguments:
        raise click.UsageError("DATA is an argument, not a setting.")

    from cutline.jobs.train import train as train_model

    train_model(data, **arguments)


def _is_epoch_setting(name: str, value: object) -> bool:
    """Return whether `name` is `min_steps` or an epoch count, which conflict with `steps` unless they are 0.

    An epoch count of 0 disables its stage, with or without `steps`.
    """
    return (name.endswith("epochs") or name == "min_steps") and str(value) not in ("0", "0.0")


def _read_config_file(config_path: Path) -> dict[str, Any]:
    """Return the file's settings, with relative paths resolved against its directory."""
    arguments = read_toml(config_path)
    directory = config_path.parent
    for name in arguments.keys() & {"method", "device", "precision", *_MODEL_SETTINGS, *_PATH_SETTINGS}:
        value = arguments[name]
        if not isinstance(value, str):
            raise click.UsageError(f"{config_path}: {name} must be a quoted string, not {value!r}.")
        path = directory / Path(value).expanduser()
        if name in _PATH_SETTINGS or (name in _MODEL_SETTINGS and path.is_dir()):
            arguments[name] = path

    reward = arguments.get("reward")
    if isinstance(reward, str):
        arguments["reward"] = _REWARD_FILE_PATTERN.sub(
            lambda match: _resolve_file(match[0], directory), reward
        )

    styles = arguments.get("style", {})
    if not isinstance(styles, dict):
        raise click.UsageError(f'{config_path}: style must be a table, as in style.funny = "jokes.txt".')
    arguments["style"] = {name: directory / Path(str(file)).expanduser() for name, file in styles.items()}
    return arguments


def _resolve_file(name: str, directory: Path) -> str:
    """Return the path of `name` in `directory` if that file exists, else `name`."""
    path = directory / name
    return str(path) if directory != Path() and path.is_file() else name


def _parse_style_flags(flags: tuple[str, ...]) -> dict[str, Path]:
    files = {}
    for flag in flags:
        name, _, file = flag.partition("=")
        if not file or name in files:
            raise click.UsageError("Give each --style as NAME=FILE, with a unique name.")
        files[name] = Path(file).expanduser()
    return files


train.params += [
    click.Option(
        [f"--{name.replace('_', '-')}"],
        metavar="NAME" if name in ("metric", "optimiser") else "N",
        help=help_text,
    )
    for name, _, help_text in Recipe.iter_fields()
]
