import pytest

from tests.support import emulator


@pytest.fixture(autouse=True, scope="module")
def needs_a_host_compiler():
    if reason := emulator.missing():
        pytest.skip(reason)
