"""widemargin train --report: a self-contained HTML page without scripts or external resources."""

from widemargin.cli.report.page import write_report

__all__ = ["write_report"]
