"""`cutline serve`"""

import gc
from pathlib import Path

import click

from cutline.cli import options


@click.command()
@options.create_model_option("to offer a choice")
@options.rerank_option
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="N", show_default=True)
@options.host_option
@options.api_key_option
@options.allow_host_option
@click.option(
    "--queue",
    type=click.IntRange(1, 10_000),
    default=64,
    metavar="N",
    help="Maximum concurrent requests. Further ones get status 429.  [default: 64]",
)
@options.device_option
@options.precision_option
def serve(
    models: tuple[str, ...],
    rerank: str | None,
    port: int,
    host: str,
    api_key: str | None,
    names: tuple[str, ...],
    queue: int,
    device: str,
    precision: str,
) -> None:
    """Serve a caption page and an HTTP API that is compatible with OpenAI and Hugging Face clients."""
    from cutline.apps import http

    access = http.AccessPolicy(host, api_key, names)
    with http.create_listener(host, port) as listener:
        from PIL import Image

        from cutline.apps.server import create_app
        from cutline.pipelines.captioner import load

        captioners = {
            name: load(model, rerank=rerank, device=device, precision=precision)
            for name, model in _assign_model_names(models).items()
        }
        for captioner in captioners.values():  # Warm up, so that no request waits for lazy loading.
            list(captioner.iter_caption_batches([Image.new("RGB", (64, 64))], captioner.resolve_options()))
        # `main` makes garbage collection rare. Restore the default threshold, since the traceback of a
        # failed request holds its image in a reference cycle.
        gc.freeze()
        gc.set_threshold(700)
        http.run_server(create_app(captioners, access, queue), listener)


def _assign_model_names(models: tuple[str, ...]) -> dict[str, str]:
    """Return the models by served name: a directory's base name, or every model as given if names collide."""
    models_by_name = {
        Path(model).resolve().name if Path(model).is_dir() else model: model for model in models
    }
    if len(models_by_name) == len(set(models)):
        return models_by_name
    return {model: model for model in models}
