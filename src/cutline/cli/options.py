"""Click options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cutline.decoding.limits import MAX_BATCH_SIZE
from cutline.decoding.options import OPTION_SPECS

_CommandDecorator = Callable[[Callable[..., None]], Callable[..., None]]

device_option = click.option(
    "--device",
    default="auto",
    metavar="NAME",
    help="cpu, cuda, cuda:N or mps.  [default: the fastest available]",
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "bf16", "fp16", "int8"]),
    default="auto",
    help="Numeric precision.  [default: the fastest that the device supports]",
)
images_option = click.option(
    "--images",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="The directory of the images that a caption file names.  [default: searched for near the file]",
)
splits_option = click.option(
    "--splits",
    type=click.Path(exists=True, path_type=Path),
    metavar="PATH",
    help="Read each image's split from this dataset, table, list file or directory of list files.",
)


def create_model_option(repeat_help: str = "for an ensemble") -> _CommandDecorator:
    help_text = f"A model directory or a Hugging Face Hub name. Repeat it {repeat_help}."
    return click.option(
        "--model", "models", multiple=True, default=["default"], metavar="NAME|DIR", help=help_text
    )


rerank_option = click.option(
    "--rerank", metavar="NAME|DIR", help="Rerank the beam's captions with siglip or a trained matching model."
)
likelihood_option = click.option(
    "--likelihood", is_flag=True, help="Rank by the model's likelihood, even if it has a matching score."
)
host_option = click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. A non-loopback address requires an API key.",
)
api_key_option = click.option(
    "--api-key",
    envvar="CUTLINE_API_KEY",
    show_envvar=True,
    metavar="KEY",
    help="Reject requests that do not send this key.",
)
allow_host_option = click.option(
    "--allow-host", "names", multiple=True, metavar="NAME", help="Also accept this Host header. Repeatable."
)
batch_size_option = click.option(
    "--batch-size",
    type=click.IntRange(1, MAX_BATCH_SIZE),
    metavar="N",
    help="Images per batch.  [default: depends on the device]",
)


def create_generation_option(name: str) -> _CommandDecorator:
    """Return the click option for `OPTION_SPECS[name]`. Click checks the type, `Options` the range."""
    spec = OPTION_SPECS[name]
    flag = f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"
    metavar = spec.metavar or "|".join(spec.choices) or None
    if spec.value_type is bool:
        # None keeps the model's default. `detail` has none: it selects the defaults.
        return click.option(flag, is_flag=True, default=False if name == "detail" else None, help=spec.help)
    if not spec.is_list:
        return click.option(flag, type=spec.value_type, metavar=metavar, help=spec.help)
    if spec.value_type is str:
        return click.option(flag, multiple=True, metavar=metavar, help=f"{spec.help} Repeatable.")
    # A list of numbers is one comma-separated argument, which `Options` parses.
    return click.option(flag, metavar=metavar, help=spec.help)


best_option = create_generation_option("best")
lookahead_option = create_generation_option("lookahead")


def add_generation_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add a flag to `command` for each keyword of `Captioner.resolve_options`."""
    for name in reversed(OPTION_SPECS):
        command = create_generation_option(name)(command)
    return command


def drop_unset_options(generation_options: dict[str, Any]) -> dict[str, Any]:
    """Remove click's () for an omitted repeatable flag, which would clear the model's default."""
    return {name: value for name, value in generation_options.items() if value != ()}
