import sys

import pytest

from widemargin.cli.main import main


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.formatwarning", None)  # restored after the command replaces it

    def run_cli(command_line, *paths):
        monkeypatch.setattr(sys, "argv", ["widemargin", *command_line.format(*paths).split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_cli
