"""Write docs/reference.md from the docstrings: python docs/make_reference.py"""

import inspect
import re
import textwrap
from pathlib import Path

import widemargin
from widemargin import plot
from widemargin.estimators.base import Estimator
from widemargin.inspection.explanation import Explanation
from widemargin.inspection.results import Margin, Margins

METHOD_NAMES = "fit predict decision_function predict_proba predict_log_proba score_samples summary"
METHOD_NAMES += " sparsify densify to_frame"


def parse_sections(documented):
    """Map each underlined docstring heading to its body, and "" to the opening text."""
    parts = re.split(
        r"^(\w+)\n-+\n", inspect.getdoc(documented).replace("``", "`"), flags=re.MULTILINE
    )
    return dict(zip(["", *parts[1::2]], map(str.strip, parts[::2]), strict=True))


def parse_entries(body):
    """Yield the name, type and description of each entry in a numpydoc section."""
    for entry in filter(None, re.split(r"\n(?=\S)", body)):
        header, _, description = entry.partition("\n")
        name, _, type_name = header.partition(" : ")
        yield name, re.sub(r", default=.*", "", type_name), " ".join(description.split())


def format_bullet(name, type_name, description, owners=""):
    text = f"- `{name}`" + f" ({type_name})" * bool(type_name) + owners
    text += f": {description}" * bool(description)
    return textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False)


def format_signature(name, documented):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(documented).parameters.values()
    ]
    text = textwrap.fill(f"{name}{inspect.Signature(parameters)}", 96, subsequent_indent="    ")
    return f"```\n{text}\n```"


def format_object(name, documented, with_entries=True, with_signature=True):
    sections = parse_sections(documented)
    lines = [
        f"### {name}",
        *([format_signature(name, documented)] if with_signature else []),
        sections.pop(""),
    ]
    for heading, body in sections.items() if with_entries else ():
        listing = "\n".join(format_bullet(*entry) for entry in parse_entries(body))
        lines.append(listing if heading != "Returns" else f"Returns:\n\n{listing}")
    return lines


def format_shared_entries(estimators, get_entries):
    """List each entry once. Name its estimators if it is rare, or if it is a less common
    description of the same name."""
    owners = {}
    for name, estimator in estimators.items():
        for entry in get_entries(estimator):
            owners.setdefault(entry, []).append(name)
    lines, sorted_entries = [], sorted(owners, key=lambda e: (e[0].lower(), -len(owners[e]), e))
    for previous, entry in zip([("",), *sorted_entries], sorted_entries, strict=False):
        lists_owners = previous[0] == entry[0] or len(owners[entry]) < 4
        lines.append(format_bullet(*entry, f", in {', '.join(owners[entry])}" * lists_owners))
    return "\n".join(lines)


def iterate_methods(estimator):
    for name in METHOD_NAMES.split():
        if (method := inspect.getattr_static(estimator, name, None)) is not None:
            yield name, "", " ".join(parse_sections(getattr(method, "fn", method))[""].split())


def render_page():
    public_objects = {name: getattr(widemargin, name) for name in widemargin.__all__}
    estimators = {
        name: value
        for name, value in public_objects.items()
        if inspect.isclass(value) and issubclass(value, Estimator)
    }
    lines = [
        "# Reference",
        "Made from the docstrings by `docs/make_reference.py`.",
        "## Estimators",
    ]
    for name, estimator in estimators.items():
        lines += format_object(name, estimator, with_entries=False)
    for heading in "Parameters", "Attributes":
        listing = format_shared_entries(
            estimators,
            lambda estimator, heading=heading: parse_entries(parse_sections(estimator)[heading]),
        )
        lines += [f"## {heading} of the estimators", listing]
    lines += [
        "## Methods of the estimators",
        format_shared_entries(estimators, iterate_methods),
        "## Functions",
    ]
    functions = {
        name: documented
        for name, documented in public_objects.items()
        if inspect.isfunction(documented)
    }
    for name, function in (
        functions | {f"plot.{name}": getattr(plot, name) for name in plot.__all__}
    ).items():
        lines += format_object(name, function)
    lines.append("## Results and warnings")
    for result_class in Margin, Margins, Explanation, widemargin.ScalingWarning:
        lines += format_object(result_class.__name__, result_class, with_signature=False)
        lines += [
            format_bullet(f"{name}()", "", description)
            for name, _, description in iterate_methods(result_class)
        ]
    return "\n\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render_page(), "utf-8")
