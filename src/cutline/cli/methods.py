"""`cutline methods`"""

import json
from typing import Any

import click

from cutline.methods import METHOD_CATALOG, find_method
from cutline.training.config import BaseConfig


@click.command()
@click.argument("name", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
def methods(name: str | None, as_json: bool) -> None:
    """List the methods that `cutline train` offers, or the settings of one."""
    rows = _list_method_settings(name) if name else _list_methods()
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif name:
        _print_table(rows)
    else:
        for row in rows:
            click.echo(f"{row['name']} ({row['paper']})\n  {row['summary']}\n  Needs {row['needs']}.")


def _print_table(rows: list[dict[str, Any]]) -> None:
    table = [["-" if cell is None else str(cell) for cell in row.values()] for row in rows]
    column_widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        click.echo("  ".join(map(str.ljust, cells, column_widths)).rstrip())


def _list_methods() -> list[dict[str, Any]]:
    return [{"name": name, **entry._asdict()} for name, entry in METHOD_CATALOG.items()]


def _list_method_settings(name: str) -> list[dict[str, Any]]:
    from cutline.jobs.unused_settings import UNUSED_SETTINGS

    method = find_method(name)
    configs: list[BaseConfig] = [method.recipe]
    if method.model_class:
        configs.insert(0, method.model_class.config_class())
    return [
        {"name": f"--{field.replace('_', '-')}", "default": config.to_dict()[field], "summary": help_text}
        for config in configs
        for field, _, help_text in config.iter_fields()
        if field not in UNUSED_SETTINGS.get(name, ())
    ]
