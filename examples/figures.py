"""Saves the examples' figures to the directory given on the command line, or to docs/figures."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt


def save_figure(name):
    default_directory = Path(__file__).parents[1] / "docs" / "figures"
    output_directory = Path(sys.argv[1]) if sys.argv[1:] else default_directory
    plt.savefig(output_directory / f"{name}.png", dpi=110)
    plt.close()
