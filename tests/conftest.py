"""Tests are grouped by what they need; a group whose need is not met skips with the reason."""

import os
import uuid
from pathlib import Path

import pytest

from algosel.backends.cuda import driver


@pytest.fixture(autouse=True, scope="session")
def _no_settings_of_the_user(tmp_path_factory):
    """For the fixtures that outlive a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ALGOSEL_MODEL", raising=False)
        patch.delenv("ALGOSEL_COMPILE", raising=False)
        patch.delenv("COLUMNS", raising=False)  # parallel workers inherit one, and reports would wrap at it
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(autouse=True)
def data_home(monkeypatch):
    """algosel's data folder, of this test alone. It does not exist yet."""
    home = Path(os.environ["XDG_DATA_HOME"], uuid.uuid4().hex)
    monkeypatch.setenv("XDG_DATA_HOME", str(home))
    return home / "algosel"


@pytest.fixture
def no_known_losses(monkeypatch):
    """Makes `enable` route the CPU calls that it would leave to PyTorch for speed."""
    monkeypatch.setattr("algosel.torch.losses.reason", lambda request, in_onednn: None)


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.path.parent.name == "gpu"]
    if on_gpu and (reason := driver.missing()):
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))
