"""The `cutline` command. Each subcommand imports its library when it runs, to keep `--help` quick."""

import atexit
import gc
import io
import logging
import sys
import warnings
from typing import Any

import click

from cutline.cli.alt_text import alt_text
from cutline.cli.bulk import bulk
from cutline.cli.caption import caption
from cutline.cli.compare import compare
from cutline.cli.download import download
from cutline.cli.edit import edit
from cutline.cli.evaluate import evaluate
from cutline.cli.explain import explain
from cutline.cli.match import match
from cutline.cli.messages import FlagFormatter, replace_parameters
from cutline.cli.methods import methods
from cutline.cli.rate import rate
from cutline.cli.score import score
from cutline.cli.search import search
from cutline.cli.serve import serve
from cutline.cli.train import train
from cutline.errors import CutlineError


class _InvalidInputError(click.ClickException):
    exit_code = 2


class _ErrorHandlingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Report a user's mistake in one line, with no traceback."""
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            # 128 + SIGINT. Click would exit with 1, which in Cutline means that only some inputs failed.
            ctx.exit(130)
        except BrokenPipeError:
            raise  # Not an input error: click exits without a message if stdout is closed, as by `head`.
        except (CutlineError, OSError) as error:
            command = self.commands[ctx.invoked_subcommand or ""]
            raise _InvalidInputError(replace_parameters(str(error), command)) from error


@click.group(cls=_ErrorHandlingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cutline")
@click.pass_context
def main(context: click.Context) -> None:
    """Caption images offline, train a captioner on your own, and score captions as the papers do."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A redirected stream on Windows is in a legacy code page.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger = logging.getLogger("cutline")
    logger.setLevel(logging.INFO)
    handler = logging.StreamHandler()
    handler.setFormatter(FlagFormatter(main.commands[context.invoked_subcommand or ""]))
    logger.handlers = [handler]
    warnings.filterwarnings("ignore", module="PIL")  # Remarks on damaged EXIF and the like, naming no file.
    # Collecting garbage among a million objects of imported libraries costs a short run a fifth of its time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


main.add_command(caption)
main.add_command(edit)
main.add_command(score)
main.add_command(compare)
main.add_command(match)
main.add_command(train)
main.add_command(evaluate)
main.add_command(methods)
main.add_command(search)
main.add_command(explain)
main.add_command(serve)
main.add_command(rate)
main.add_command(alt_text)
main.add_command(bulk)
main.add_command(download)
