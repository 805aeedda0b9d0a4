"""`cutline bulk`"""

import sys
from importlib.util import find_spec
from typing import Any

import click
from click.core import ParameterSource

from cutline.cli import options as shared
from cutline.errors import CutlineError

_MAX_REPORTED_FAILURES = 20


@click.command(no_args_is_help=True)
@click.argument("inputs", nargs=-1, required=True)
@shared.create_model_option()
@click.option(
    "--out",
    required=True,
    metavar="DIR|URL",
    help="The output directory. An interrupted run resumes from its part files.",
)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["parquet", "jsonl"], case_sensitive=False),
    default="parquet",
    show_default=True,
    help="The format of the part files.",
)
@click.option(
    "--overwrite",
    is_flag=True,
    help="Delete the rows of edited or unlisted inputs, and the parts of other models or options.",
)
@click.option(
    "--part-size",
    type=click.IntRange(1, 1_000_000),
    default=1000,
    metavar="N",
    help="Image files per part. A shard is always one part.  [default: 1000]",
)
@click.option(
    "--address",
    envvar="RAY_ADDRESS",
    metavar="auto|HOST:PORT",
    help="A running Ray cluster.  [default: $RAY_ADDRESS, or start one on this machine]",
)
@click.option(
    "--workers",
    type=click.IntRange(1),
    metavar="N",
    help="Number of worker processes.  [default: as many as fit]",
)
@click.option("--threads", type=click.IntRange(1), metavar="N", help="CPU cores per worker.  [default: 2]")
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    help="With cuda, each worker gets a GPU.  [default: cuda if the cluster has one]",
)
@shared.precision_option
@shared.batch_size_option
@shared.add_generation_options
@shared.rerank_option
def bulk(
    inputs: tuple[str, ...],
    out: str,
    format_name: str,
    overwrite: bool,
    part_size: int,
    address: str | None,
    workers: int | None,
    threads: int | None,
    device: str,
    models: tuple[str, ...],
    rerank: str | None,
    precision: str,
    batch_size: int | None,
    **generation_options: Any,
) -> None:
    """Caption directories or WebDataset shards with Ray. INPUTS are paths, fsspec URLs or patterns.

    Exits with 0 if every image was captioned, 1 if some failed, and 2 for wrong usage or unusable input.
    """
    if not all(map(find_spec, ("ray", "braceexpand", "fsspec", "pandas", "pyarrow"))):
        raise CutlineError("bulk needs the cluster extra: pip install 'cutline[cluster]'")
    if generation_options["keywords"] == "xmp":
        raise click.UsageError("bulk reads no sidecars, so it does not support --keywords xmp.")

    from tqdm import tqdm

    from cutline.apps.batch_inference.cluster import WorkerPool, connect_to_cluster
    from cutline.apps.batch_inference.model_spec import ModelSpec
    from cutline.apps.batch_inference.run import BatchInferenceJob
    from cutline.data.writers.reports import escape_control_characters

    model_spec = ModelSpec(
        models, rerank, precision, batch_size, shared.drop_unset_options(generation_options)
    )
    job = BatchInferenceJob(inputs, out, format_name, part_size, overwrite)
    has_part_size = click.get_current_context().get_parameter_source("part_size") != ParameterSource.DEFAULT
    if has_part_size and all(unit.files[0].is_shard for unit in job.units):
        raise click.UsageError(
            "--part-size applies to image files, and every input is a shard (one part each)."
        )
    if address == "local":  # Ray would start a cluster without the restrictions of `connect_to_cluster`.
        address = None
    with connect_to_cluster(address):
        worker_pool = WorkerPool.from_cluster_resources(device, threads, workers, can_autoscale=bool(address))
        results = job.process_units(model_spec, worker_pool)
        progress = tqdm(results, total=len(job.units), unit="part", disable=None, leave=False)
        failure_count = 0
        for result in progress:
            progress.total = len(job.units)  # A resumed run keeps the units of earlier runs.
            if result.error_message:
                failure_count += 1
                if failure_count <= _MAX_REPORTED_FAILURES:
                    tqdm.write(escape_control_characters(result.error_message), file=sys.stderr)
    click.echo(escape_control_characters(job.format_summary()), err=True)
    sys.exit(1 if job.counts["failed"] or job.unfinished_units else 0)
