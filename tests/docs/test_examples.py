"""Run each page's examples from top to bottom, in a separate directory."""

import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from click.testing import CliRunner
from docs.doc_parser import PAGES, extract_commands, parse_page

from cutline.apps.human_eval.assignment import get_next_assignment, save_answer
from cutline.cli import main
from cutline.jobs import train as training


@pytest.fixture
def directory(example_directory, tmp_path, monkeypatch):
    """Servers and clusters are not started: their commands end once the flags are parsed."""
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "repository_directory"))
    monkeypatch.setattr(main.commands["serve"], "callback", None)
    monkeypatch.setattr(main.commands["bulk"], "callback", None)
    monkeypatch.setattr(main.commands["rate"].commands["serve"], "callback", answer_all_assignments)


def answer_all_assignments(study, **flags):
    while turn := get_next_assignment(study, "Ada"):
        save_answer(study, "Ada", turn.id, 1)


def run_block(block, variables):
    if block.info == "python":
        exec(block.content, variables)
    elif block.info == "console":
        for command in extract_commands(block.content):
            run_command(command)
    elif block.info == "toml":  # A first line of comment shows how the file is used.
        for command in extract_commands(block.content.partition("\n")[0].removeprefix("#")):
            Path(command.arguments[command.arguments.index("--config") + 1]).write_text(block.content)
            run_command(command)


def run_command(command):
    stdin = "cat.jpg\n" if "|" in command.before else None
    if command.after[:1] == ["<"]:
        stdin = Path(command.after[1]).read_text()
    with patch.object(
        training, "train", resolve_config_only if "torchrun" in command.before else training.train
    ):
        result = CliRunner().invoke(main, command.arguments, input=stdin, catch_exceptions=False)
    assert result.exit_code == 0, f"cutline {' '.join(command.arguments)}\n{result.output}"


def resolve_config_only(data, out, method=None, encoder=None, start=None, style=(), **flags):
    settings = flags.keys() - {"images", "splits", "text", "source", "device", "precision"}
    training.resolve_run_config(method, encoder, start, {name: flags[name] for name in settings}, list(style))


@pytest.mark.parametrize("page", PAGES)
def test_page_examples_run(page, directory):
    variables = {"__name__": "__main__"}
    for block in parse_page(page):
        try:
            run_block(block, variables)
        except Exception as error:
            error.add_note(f"In the example at {page}:{block.map[0] + 1}")
            raise


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("$ cutline caption gone.jpg\nits output", "no such file"),
        ("KEY=1 cutline serve --prot 80  # a comment", "--prot"),
        ("torchrun -m cutline train /data --out /model \\\n  --widht 8", "no setting 'widht'"),
    ],
)
def test_wrong_example_fails(line, message, directory):
    [command] = extract_commands(line)
    with pytest.raises(AssertionError, match=message):
        run_command(command)
