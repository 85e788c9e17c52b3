"""The command-line interface. Each command imports its implementation only when it runs."""

import contextlib
import enum
import gc
import json
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import widemargin
from widemargin.cli.read_options import SharedReadOptions, add_read_options, parse_row_range

app = typer.Typer(
    help="Support vector machines, from a data file to a model that you can ship.",
    epilog="Exit codes: 0 done, 1 a file or setting is unusable, 2 wrong usage, 130 interrupted.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

TaskChoice = enum.StrEnum("TaskChoice", ["classification", "regression", "outliers"])
KernelChoice = enum.StrEnum(
    "KernelChoice", ["auto", "linear", "poly", "rbf", "sigmoid", "laplacian", "exponential", "chi2"]
)
ScoringChoice = enum.StrEnum("ScoringChoice", ["accuracy", "balanced_accuracy", "f1", "f1_macro"])
FormatChoice = enum.StrEnum("FormatChoice", ["onnx", "libsvm"])

DataArgument = Annotated[
    Path,
    typer.Argument(
        metavar="DATA",
        help="A CSV, TSV, JSON lines, Parquet, Arrow, xlsx, ARFF or LIBSVM file, which may be "
        "compressed; a directory of Parquet files; or - for standard input.",
    ),
]
ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file from train.")]
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", help="By default, standard output.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
FirstIndexOption = Annotated[
    int | None,
    typer.Option(min=0, max=1, help="The index of a LIBSVM file's first feature, if ambiguous."),
]
TargetOption = Annotated[str | None, typer.Option(help="The column to predict.")]


def _validate_fraction(value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:
        raise typer.BadParameter(f"expected a fraction strictly between 0 and 1, got {value:g}")
    return value


def _make_columns_option(help_text: str, metavar: str = "COL") -> Any:
    return typer.Option(metavar=metavar, help=f"{help_text} It can be given several times.")


ThresholdOption = Annotated[
    float | None,
    typer.Option(
        callback=_validate_fraction,
        help="Predict the second of two classes at or above this probability.",
    ),
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"widemargin {widemargin.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


@app.command()
@add_read_options
def train(
    read_options: SharedReadOptions,
    data: DataArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    target: TargetOption = None,
    report: Annotated[
        Path | None, typer.Option(help="Also write an HTML page with the summary and plots.")
    ] = None,
    task: Annotated[
        TaskChoice | None, typer.Option(help="By default, inferred from the target.")
    ] = None,
    literal_labels: Annotated[
        bool | None,
        typer.Option(help="Whether NA or - is a class, and yes differs from YES."),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(metavar="COL", help="Keep rows with equal COL on one side of every split."),
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COL", help="Hold out the rows with the latest COL.")
    ] = None,
    drop: Annotated[list[str] | None, _make_columns_option("Exclude a column.")] = None,
    number: Annotated[list[str] | None, _make_columns_option("Read a column as numbers.")] = None,
    category: Annotated[
        list[str] | None, _make_columns_option("Read a column as categories.")
    ] = None,
    date: Annotated[
        list[str] | None, _make_columns_option("Read a column as dates or times.")
    ] = None,
    text: Annotated[list[str] | None, _make_columns_option("Read a column as free text.")] = None,
    duration: Annotated[
        list[str] | None, _make_columns_option("Read a column as durations.")
    ] = None,
    date_format: Annotated[
        list[str] | None, _make_columns_option("Read dates by a strptime format.", "COL=%d/%m/%Y")
    ] = None,
    duration_format: Annotated[
        list[str] | None, _make_columns_option("Read 12:30 as %M:%S or as %H:%M.", "COL=%M:%S")
    ] = None,
    unit: Annotated[
        list[str] | None,
        _make_columns_option("Multiply numbers by their suffix's factor.", "COL=k:1000,M:1e6"),
    ] = None,
    scoring: Annotated[
        ScoringChoice | None,
        typer.Option(
            help="The metric that thresholds maximise. By default, f1_macro if imbalanced."
        ),
    ] = None,
    threshold: ThresholdOption = None,
    kernel: Annotated[
        KernelChoice, typer.Option(help="auto tries linear and rbf.")
    ] = KernelChoice.auto,
    C: Annotated[
        float | None, typer.Option("-C", "--cost", help="The cost of a violation.")
    ] = None,
    gamma: Annotated[str | None, typer.Option(help="A number, scale or auto.")] = None,
    nu: Annotated[
        float | None, typer.Option(help="The maximum fraction of margin violators or outliers.")
    ] = None,
    epsilon: Annotated[float | None, typer.Option(help="The largest unpenalised error.")] = None,
    degree: Annotated[int, typer.Option(help="The degree of the poly kernel.")] = 3,
    coef0: Annotated[
        float, typer.Option(help="The constant term of the poly and sigmoid kernels.")
    ] = 0.0,
    scale: Annotated[
        bool, typer.Option(help="Scale numbers, or train on them as they are.")
    ] = True,
    balance: Annotated[
        bool | None,
        typer.Option(help="Weight every class equally, or every row."),
    ] = None,
    probability: Annotated[
        bool | None,
        typer.Option(help="Calibrate probabilities. By default, unless -C or --nu is given."),
    ] = None,
    max_time: Annotated[float, typer.Option(help="Seconds for tuning and fitting.")] = 60.0,
    threads: Annotated[int | None, typer.Option(help="By default, every core.")] = None,
    device: Annotated[str, typer.Option(help="cpu, or a GPU such as cuda.")] = "cpu",
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Tune and fit on this Dask cluster.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the held-out rows and the folds.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Prepare the columns, choose a model, and save it. Parameters that you set are not tuned."""
    _check_output(output, data)
    if report is not None:
        _check_output(report, data)
        if report.resolve() == output.resolve():
            raise ValueError("--report and --output name the same file.")
    with _import_without_gc():
        from widemargin.cli import column_options, train_command

    settings = {"kernel": kernel.value, "degree": degree, "coef0": coef0, "scale": scale}
    settings |= {"max_time": max_time, "n_jobs": threads, "random_state": seed}
    if scheduler is not None and device != "cpu":
        raise ValueError("--scheduler and --device both select where to fit; give only one.")
    settings["device"] = device if scheduler is None else "dask"
    optional_params = {
        "C": C,
        "gamma": gamma,
        "nu": nu,
        "epsilon": epsilon,
        "balance": balance,
        "probability": probability,
        "scoring": scoring and scoring.value,
        "threshold": threshold,
    }
    columns_by_type = {"drop": drop, "number": number, "category": category}
    columns_by_type |= {"date": date, "text": text, "duration": duration}
    declarations = column_options.parse_declarations(
        columns_by_type, date_format, duration_format, unit
    )
    settings |= {"columns": declarations, "time": time}
    fixed_params = {name: value for name, value in optional_params.items() if value is not None}
    with train_command.connect_to_scheduler(scheduler):
        target_options = train_command.TargetOptions(
            target, task and task.value, literal_labels, group
        )
        result = train_command.train_model(
            data, output, report, target_options, settings, fixed_params, read_options
        )
    _print_result(result, as_json)


@app.command()
@add_read_options
def predict(
    read_options: SharedReadOptions,
    model: ModelArgument,
    data: DataArgument,
    output: OutputOption = None,
    probability: Annotated[
        bool, typer.Option("--probability", help="Add each class's probability.")
    ] = False,
    scores: Annotated[bool, typer.Option("--scores", help="Add the decision values.")] = False,
    interval: Annotated[
        bool, typer.Option("--interval", help="Add a regression's lower and upper bounds.")
    ] = False,
    coverage: Annotated[
        float | None,
        typer.Option(callback=_validate_fraction, help="The intervals' coverage; 0.9 by default."),
    ] = None,
    threshold: ThresholdOption = None,
    keep: Annotated[list[str] | None, _make_columns_option("Copy a column to the output.")] = None,
    first_index: FirstIndexOption = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Write JSON lines in place of CSV.")
    ] = False,
) -> None:
    """Write one row of CSV per row of DATA. If DATA has the target, also print the score."""
    if output is not None:
        _check_output(output, data, model)
    with _import_without_gc():
        from widemargin.cli import predict_command

    read_options = read_options._replace(first_index=first_index)
    coverage = coverage or (0.9 if interval else None)
    options = predict_command.PredictOptions(
        probability, scores, coverage, threshold, keep or [], as_json
    )
    predict_command.write_predictions(model, data, output, read_options, options)


@app.command()
@add_read_options
def evaluate(
    read_options: SharedReadOptions,
    model: ModelArgument,
    data: DataArgument,
    target: TargetOption = None,
    normal_label: Annotated[
        str | None, typer.Option(help="For an outlier detector, the label of the inliers.")
    ] = None,
    first_index: FirstIndexOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a model on data that has the target."""
    with _import_without_gc():
        from widemargin.cli import predict_command

    read_options = read_options._replace(first_index=first_index)
    _print_result(
        predict_command.evaluate_model(model, data, target, normal_label, read_options), as_json
    )


@app.command()
@add_read_options
def explain(
    read_options: SharedReadOptions,
    model: ModelArgument,
    data: DataArgument,
    rows: Annotated[
        list[str] | None,
        typer.Option(metavar="1,5,10-20", help="Rows of DATA, counted from 1. By default, all."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="The number of columns to name per row.")] = 5,
    keep: Annotated[list[str] | None, _make_columns_option("Copy a column to the output.")] = None,
    output: OutputOption = None,
    first_index: FirstIndexOption = None,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Write CSV, as is the default for a file.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write JSON lines.")] = False,
) -> None:
    """Per row of DATA, show the prediction and the columns that contributed most."""
    if as_csv and as_json:
        raise typer.BadParameter("give only one of them", param_hint="--csv and --json")
    row_ranges = [
        parse_row_range(part, "--rows") for value in rows or () for part in value.split(",")
    ]
    if output is not None:
        _check_output(output, data, model)
    with _import_without_gc():
        from widemargin.cli import explain_command

    output_format = "json" if as_json else "csv" if as_csv or output else "table"
    options = explain_command.ExplainOptions(row_ranges, top, keep or [], output_format)
    explain_command.write_explanations(
        model, data, output, read_options._replace(first_index=first_index), options
    )


@app.command()
def inspect(model: ModelArgument, as_json: JsonOption = False) -> None:
    """Describe a model: its columns, its settings and its held-out score."""
    with _import_without_gc():
        from widemargin.cli import inspect_command

    _print_result(inspect_command.inspect_model(model), as_json)


@app.command()
def export(
    model: ModelArgument,
    output_format: Annotated[FormatChoice, typer.Option("--format", help="The format to write.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    by_column: Annotated[
        bool, typer.Option("--by-column", help="For ONNX: an input per column, even of numbers.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Convert a model, with its preprocessing, for other software."""
    _check_output(output, model)
    if output_format.value == "onnx":
        widemargin.to_onnx(widemargin.load(model), output, by_column=by_column or None)
    elif by_column:
        raise typer.BadParameter("it requires --format onnx", param_hint="--by-column")
    else:
        widemargin.to_libsvm(widemargin.load(model), output)
    _print_result(
        ({"format": output_format.value, "output": str(output)}, f"Wrote {output}"), as_json
    )


@app.command("compile")
def compile_functions(
    cpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A processor such as x86-64-v3; by default, this one."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compile all functions ahead of time, for example when building a container image."""
    with _import_without_gc():
        from widemargin.cli import compile_command

    _print_result(compile_command.compile_all_functions(cpu), as_json)


@app.command()
@add_read_options
def explore(
    read_options: SharedReadOptions,
    data: Annotated[
        Path | None, typer.Argument(metavar="[DATA]", help="A table to take two columns from.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="The column to predict: classes or numbers.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="By default, a free port.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
) -> None:
    """Explore points, kernels and margins on a local web page, until Ctrl-C."""
    from widemargin.engine.runtime.extras import import_extra

    for module in "starlette", "uvicorn":
        import_extra(module, "explore")
    from widemargin.explorer import file_columns, server

    server.serve(
        None if data is None else file_columns.read_columns(data, target, read_options),
        port,
        browser,
    )


@contextlib.contextmanager
def _import_without_gc() -> Iterator[None]:
    """Exclude imported libraries from garbage collection, which would slow startup and exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _check_output(output: Path, *inputs: Path) -> None:
    """Reject an unusable output path before any work is done or any input is overwritten."""
    if output.is_dir():
        raise ValueError(f"{output} is a directory; give the name of a file.")
    if not output.parent.is_dir():
        raise ValueError(f"The directory {output.parent} does not exist.")
    if output.exists() and any(_contains_file(path, output) for path in inputs):
        raise ValueError(f"{output} is also an input, and would be overwritten.")


def _contains_file(source: Path, file: Path) -> bool:
    if source.is_dir():
        return file.resolve().is_relative_to(source.resolve())
    return source.exists() and file.samefile(source)


def _print_result(result: tuple[dict[str, Any], str], as_json: bool) -> None:
    report, text = result
    if as_json:  # JSON has no NaN or infinity, so they become null
        text = json.dumps(report, default=str)
        text = json.dumps(json.loads(text, parse_constant=lambda _: None))
    print(text)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="widemargin")
    except BrokenPipeError:  # the reader, such as head, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
    except MemoryError:
        sys.exit("error: there is not enough memory for this data.")
    except (ValueError, TypeError, ImportError) as error:
        sys.exit(f"error: {error}")
