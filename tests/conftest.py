"""Tests are grouped by what they need; a group whose need is not met skips with the reason."""

import pytest

from algosel.backends.cuda import driver


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.path.parent.name == "gpu"]
    if on_gpu and (reason := driver.missing()):
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))
