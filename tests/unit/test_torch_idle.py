"""The warning of an `enable()` block that routed nothing."""

import warnings

import pytest

import algosel

torch = pytest.importorskip("torch")
X, W = torch.ones(1, 2, 5, 5), torch.ones(3, 2, 3, 3)


@pytest.fixture
def caught():
    algosel.torch._warn_of_idleness.cache_clear()
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        yield found


def routed_call():
    with algosel.options(algorithm="direct"):
        torch.conv2d(X, W)


def test_it_gives_the_causes_once_and_points_at_the_block(caught):
    for _ in range(2):
        with algosel.torch.enable(), algosel.torch.enable():
            torch.conv2d(X, W)
            torch.conv2d(X.double(), W.double())
    with algosel.torch.enable():
        pass
    left, empty = caught
    assert "stayed with PyTorch (faster on the CPU; no fast kernel for the dtype)" in str(left.message)
    assert "none reached it" in str(empty.message)
    assert (left.category, left.filename) == (RuntimeWarning, __file__)


def test_one_routed_call_an_exception_or_disable_is_quiet(caught):
    with algosel.torch.enable():
        torch.conv2d(X, W)
        routed_call()
    with pytest.raises(KeyError), algosel.torch.enable():
        raise KeyError
    algosel.torch.enable()
    algosel.torch.disable()
    assert not caught


def test_an_inner_block_is_judged_by_its_own_calls(caught):
    with algosel.torch.enable():
        routed_call()
        with algosel.torch.enable():
            routed_call()
        with algosel.torch.enable(devices="cuda"):
            routed_call()
    assert len(caught) == 1 and "`devices` leaves out cpu" in str(caught[0].message)


def test_as_an_error_it_leaves_the_switch_off(caught):
    warnings.simplefilter("error")
    with pytest.raises(RuntimeWarning), algosel.torch.enable() as routing:
        pass
    routed_call()
    assert not routing.routes
