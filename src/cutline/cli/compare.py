"""`cutline compare`"""

from typing import Any

import click

from cutline.cli.score import add_scoring_options, exit_if_partial


@click.command()
@click.argument("results", nargs=-1, required=True)
@click.argument("references")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "markdown", "json"]),
    default="text",
    show_default=True,
    help="Output format.",
)
@click.option("--json", "as_json", is_flag=True, help="Short for --format json.")
@add_scoring_options
def compare(
    results: tuple[str, ...], references: str, output_format: str, as_json: bool, subset: bool, **options: Any
) -> None:
    """Score several systems, and test each against the first.

    Give two or more files of RESULTS, then the REFERENCES. Only images in every file are scored.
    """
    from cutline.metrics import comparison, report

    result = comparison.compare(results, references, **options)
    if as_json or output_format == "json":
        click.echo(report.format_comparison_json(result))
    else:
        click.echo(report.format_comparison_table(result, markdown=output_format == "markdown"))
    exit_if_partial(result.baseline, subset)
