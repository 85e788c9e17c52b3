"""HTML builders for the report. Any value that is not `Html` is escaped as text."""

import base64
import html
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import matplotlib

from widemargin.plot import style

# Figures are small, so that their text stays legible on a phone.
FIGURE_SIZE_INCHES = 4.4, 4.4

PAGE_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 68rem;
  margin: 0 auto; padding: 1rem .8rem 3rem; overflow-wrap: anywhere; print-color-adjust: exact; }}
h1 {{ font-size: 1.5rem; line-height: 1.25; }}
h2 {{ font-size: 1.2rem; margin: 2rem 0 .4rem; border-bottom: 1px solid #ccc; }}
h3 {{ font-size: 1rem; margin: .8rem 0 .2rem; }}
p, ul {{ margin: .4rem 0; max-width: 48rem; }}
.warning {{ padding: .5rem .7rem; background: #fff8e6; border: 1px solid #e69f00; }}
.grid {{ display: grid; gap: .5rem 2rem; align-items: start;
  grid-template-columns: repeat(auto-fit, minmax(min(20rem, 100%), 1fr)); }}
.grid > * {{ min-width: 0; break-inside: avoid; }}
table {{ border-collapse: collapse; margin: .5rem 0; font-size: min(.9rem, 3.2vw); }}
th, td {{ padding: .2rem min(.5rem, 1.1vw); text-align: left; vertical-align: top; }}
th {{ vertical-align: bottom; }}
.number {{ text-align: right; overflow-wrap: normal; font-variant-numeric: tabular-nums; }}
td.number {{ white-space: nowrap; }}
td:not(.number) {{ min-width: 6.5em; }}
tr + tr {{ border-top: 1px solid #eee; }}
mark {{ background: #fbdccb; color: #8a2a00; font-weight: bold; padding: 0 .15em; }}
.bar {{ display: inline-block; height: .8em; background: #0072b2; }}
img {{ display: block; width: 100%; max-width: 28rem; }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


class Html(str):
    __slots__ = ()


def join_html(*children: Any) -> Html:
    return Html(
        "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    )


def render_tag(name: str, *children: Any, css_class: str = "") -> Html:
    opening = f'{name} class="{css_class}"' if css_class else name
    return Html(f"<{opening}>{join_html(*children)}</{name}>\n")


def render_page(title: str, *children: Any) -> str:
    return PAGE_TEMPLATE.format(title=join_html(title), body=join_html(*children))


def render_section(title: str, *children: Any) -> Html:
    """Return a titled section, or empty HTML if all `children` are empty."""
    return render_tag("section", render_tag("h2", title), *children) if any(children) else Html()


def render_subsection(title: str, caption: str, *children: Any) -> Html:
    return render_tag(
        "div", render_tag("h3", title), render_tag("p", caption) if caption else "", *children
    )


def render_grid(*children: Html) -> Html:
    return render_tag("div", *children, css_class="grid") if any(children) else Html()


def render_list(sentences: Iterable[str]) -> Html:
    return render_tag(
        "ul",
        *(render_tag("li", f"{sentence[:1].upper()}{sentence[1:]}.") for sentence in sentences),
    )


def render_table(
    headings: Sequence[Any], rows: Iterable[Sequence[Any]], numeric_columns: Iterable[int]
) -> Html:
    """The columns at the indices `numeric_columns` are right-aligned and do not wrap."""
    numeric_indices = set(numeric_columns)

    def render_row(cells: Sequence[Any], name: str) -> Html:
        rendered_cells = (
            render_tag(name, cell, css_class="number" * (index in numeric_indices))
            for index, cell in enumerate(cells)
        )
        return render_tag("tr", *rendered_cells)

    return render_tag("table", render_row(headings, "th"), *(render_row(row, "td") for row in rows))


def render_bar(fraction: float) -> Html:
    return Html(f'<span class="bar" style="width: {6.5 * fraction:.2f}em"></span>')


def render_figure(description: str, draw: Callable[..., Any], *arguments: Any) -> Html:
    """Embed a plot as an SVG image, which cannot run scripts.

    Text is kept as text, so that the browser renders it with its fonts.
    """
    figure, stream = style.create_figure(FIGURE_SIZE_INCHES), io.BytesIO()
    rc_params: Any = {"svg.fonttype": "none", "svg.hashsalt": "widemargin"}
    with matplotlib.rc_context(rc_params), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        draw(*arguments, ax=figure.add_subplot())
        figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    content = base64.b64encode(stream.getvalue()).decode()
    return Html(f'<img alt="{join_html(description)}" src="data:image/svg+xml;base64,{content}">\n')
