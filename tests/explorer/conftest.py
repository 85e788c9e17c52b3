import contextlib
import threading
from pathlib import Path

import pandas as pd
import pytest

from widemargin.explorer import file_columns, server, solving
from widemargin.formats.readers.sources import ReadOptions


@pytest.fixture(autouse=True)
def disabled_fit_timeout(monkeypatch):
    """Fits must not time out on a loaded machine."""
    monkeypatch.setattr(solving, "FIT_TIMEOUT_SECONDS", 1e6)


@contextlib.contextmanager
def run_server(path, target):
    uvicorn_server = server.create_server(
        file_columns.read_columns(path, target, ReadOptions()), "secret"
    )
    with server.open_listener(0) as listener:
        host, port = listener.getsockname()
        server.warm_up_jit()
        thread = threading.Thread(target=uvicorn_server.run, args=[[listener]])
        thread.start()
        try:
            yield f"{host}:{port}"
        finally:
            uvicorn_server.should_exit = True
            thread.join()


@pytest.fixture(scope="package")
def penguins_path(tmp_path_factory):
    """A CSV file with HTML markup in one column name and one class name."""
    table = pd.read_csv(Path(__file__).parents[2] / "examples" / "penguins.csv")
    table = table.rename(columns={"bill_length_mm": "<i id=bad>bill</i>"})
    path = tmp_path_factory.mktemp("explorer") / "penguins.csv"
    table.replace("Adelie", "<b id=bad>A</b>").to_csv(path, index=False)
    return path


@pytest.fixture(scope="package")
def address(penguins_path):
    with run_server(penguins_path, "species") as server_address:
        yield server_address


@pytest.fixture
def regression_address(penguins_path):
    with run_server(penguins_path, "body_mass_g") as server_address:
        yield server_address
