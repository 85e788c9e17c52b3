"""The options for reading DATA, which every command that takes a data file shares."""

import enum
import functools
import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

if TYPE_CHECKING:
    from widemargin.formats.readers.sources import ReadOptions

    SharedReadOptions: TypeAlias = ReadOptions
else:
    SharedReadOptions = Any  # importing the readers would slow down --help

QuotingChoice = enum.StrEnum("QuotingChoice", ["double", "backslash", "none"])


def parse_row_range(text: str, option: str) -> range:
    match = re.fullmatch(r"([1-9]\d{0,17})(?:-(\d{1,18}))?", text.strip())
    if match and (row_range := range(int(match[1]), int(match[2] or match[1]) + 1)):
        return row_range
    raise typer.BadParameter(
        f"{text!r} is neither a positive integer nor a range such as 1-3", param_hint=option
    )


def _build_read_options(
    encoding: Annotated[str, typer.Option(help="The text encoding of DATA.")] = "utf-8",
    decimal: Annotated[
        str | None, typer.Option(help="The decimal mark, . or , if it is ambiguous in DATA.")
    ] = None,
    day_first: Annotated[
        bool | None,
        typer.Option("--day-first/--month-first", help="The order in dates such as 01/02/2024."),
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet to read from a workbook.")] = None,
    header: Annotated[
        bool | None,
        typer.Option(help="Whether DATA has a header row. Without one, its columns are 1, 2, ..."),
    ] = None,
    header_rows: Annotated[
        str | None,
        typer.Option(
            metavar="1-2", help="The rows of the header. The first of them has the names."
        ),
    ] = None,
    quoting: Annotated[
        QuotingChoice | None,
        typer.Option(help="How a quote is escaped in a quoted cell; none if no cell is quoted."),
    ] = None,
    comments: Annotated[
        bool | None, typer.Option(help="Whether a line that starts with # is a comment.")
    ] = None,
) -> "ReadOptions":
    from widemargin.formats.readers.sources import ReadOptions

    if decimal not in (None, ".", ","):
        raise typer.BadParameter(f"expected . or , but got {decimal!r}", param_hint="--decimal")
    try:
        "".encode(encoding)
    except LookupError:
        raise typer.BadParameter(f"{encoding} is unknown", param_hint="--encoding") from None
    rows = None if header_rows is None else parse_row_range(header_rows, "--header-rows")
    if rows and header is False:
        raise typer.BadParameter("it contradicts --no-header", param_hint="--header-rows")
    return ReadOptions(
        encoding=encoding,
        decimal=decimal,
        day_first=day_first,
        sheet=sheet,
        header=header,
        header_rows=(rows[0], rows[-1]) if rows else None,
        quoting=quoting and quoting.value,
        comments=comments,
    )


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter, a ReadOptions, by one option per setting."""
    shared_parameters = inspect.signature(_build_read_options).parameters
    _, *command_parameters = inspect.signature(command).parameters.values()
    parameters = [*command_parameters, *shared_parameters.values()]

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        settings = {name: arguments.pop(name) for name in shared_parameters}
        command(_build_read_options(**settings), **arguments)

    vars(run_command)["__signature__"] = inspect.Signature(parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
