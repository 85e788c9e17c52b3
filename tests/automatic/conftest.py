import pytest

from widemargin.automatic import kernel_learning, procedure, time_budget, tuner
from widemargin.engine.runtime import fit_monitor


@pytest.fixture(scope="module", autouse=True)
def frozen_clock():
    """Prevents the machine's load from changing what fits within `max_time`."""
    with pytest.MonkeyPatch.context() as patch:
        for module in fit_monitor, time_budget, kernel_learning, procedure, tuner:
            patch.setattr(module, "read_clock", lambda: 0.0)
        yield
