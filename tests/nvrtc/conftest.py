from pathlib import Path

import pytest

from algosel.backends.cuda import compiler
from algosel.errors import BackendError


@pytest.fixture
def nvrtc(monkeypatch):
    """Skips without NVRTC. Binaries stay in the checkout's build folder, so that a second run is quick."""
    try:
        compiler._nvrtc()
    except BackendError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("ALGOSEL_CACHE", str(Path(__file__).parents[2] / "build" / "cubins"))
