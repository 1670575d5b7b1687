"""What all commands share: `--json`, exit statuses, and errors without tracebacks."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import wraps
from typing import Any, NoReturn

import click

from fldp_audit.cli.streams import echo, encodable
from fldp_audit.common import serial
from fldp_audit.common.errors import Failure, Refusal
from fldp_audit.presentation.plain_text import visible

DONE, FAILED, REFUSED, VIOLATION, INCONCLUSIVE = range(5)
_INTERRUPTED = 130


@dataclass(frozen=True)
class Answer:
    """A command's result, for scripts and for people."""

    values: Any
    show: Callable[[], None]
    status: int = DONE


class _EncodableHelp(click.Command):
    def get_help(self, ctx: click.Context) -> str:
        return encodable(super().get_help(ctx), sys.stdout)


class Command(_EncodableHelp):
    """Lists its options under the headings that they carry."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                groups.setdefault(getattr(parameter, "heading", "Options"), []).append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records)


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        echo(prefix + visible(record.getMessage()), err=True)


@contextmanager
def _logging(*, verbose: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("fldp_audit"), _ToStandardError()
    before = logger.level, logger.propagate
    logger.setLevel(logging.INFO if verbose else logging.WARNING)
    logger.propagate = False  # Opacus gives the root logger a handler of its own
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


def command(function: Callable[..., Answer]) -> click.Command:
    @wraps(function)
    def answer(as_json: bool, verbose: bool, **options: Any) -> int:
        # Whatever a user's own code prints must not mix with the answer.
        with redirect_stdout(sys.stderr), _logging(verbose=verbose):
            result = function(**options)
        if as_json:
            click.echo(serial.dumps(result.values))
        else:
            result.show()
        return result.status

    made = click.command(cls=Command)(answer)
    made.params.append(
        click.Option(
            ["--json", "as_json"], is_flag=True, help="Write one JSON object to standard output."
        )
    )
    made.params.append(click.Option(["--verbose"], is_flag=True, help="Log each stage."))
    return made


def _stop(message: str, status: int, arguments: Sequence[str]) -> NoReturn:
    echo(f"Error: {visible(' '.join(message.splitlines()))}", err=True)
    if "--json" in arguments:
        click.echo(serial.dumps({"error": message}))
    sys.exit(status)


class Program(_EncodableHelp, click.Group):
    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(
            name,
            context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
            **settings,
        )
        click.version_option(package_name="fldp-audit")(self)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def main(self, args: Sequence[str] | None = None, *rest: Any, **settings: Any) -> NoReturn:
        arguments = sys.argv[1:] if args is None else args
        try:
            settings["standalone_mode"] = False
            sys.exit(super().main(arguments, *rest, **settings))
        except click.exceptions.NoArgsIsHelpError as problem:
            problem.show()
            sys.exit(REFUSED)
        except click.ClickException as problem:
            _stop(problem.format_message(), REFUSED, arguments)
        except Refusal as problem:
            _stop(str(problem), REFUSED, arguments)
        except click.Abort:
            _stop(
                "Interrupted. A run that has begun goes on with --resume.", _INTERRUPTED, arguments
            )
        except MemoryError:
            _stop("There is not enough memory.", FAILED, arguments)
        except OSError as problem:
            _stop(
                f"{problem.strerror}: {problem.filename}" if problem.filename else str(problem),
                FAILED,
                arguments,
            )
        except Failure as problem:
            _stop(str(problem), FAILED, arguments)
