"""GPUs that the installed NVRTC does not know."""

from dataclasses import replace

import pytest

from algosel.backends.cuda import compiler, driver, probes
from algosel.errors import BackendError
from algosel.tuning.status import survey
from tests.support.gpus import card

pytestmark = pytest.mark.usefixtures("nvrtc")

(KERNEL,) = probes.clock().kernels


@pytest.mark.parametrize("arch", [37, 990])
def test_compiling_and_info_both_name_the_gpu(monkeypatch, arch):
    with pytest.raises(BackendError, match=f"cannot compile for this GPU, an sm_{arch}: ") as raised:
        compiler.cubin(KERNEL, arch)
    monkeypatch.setattr(driver, "driver_version", compiler.version)
    assert str(raised.value) in survey(replace(card("v100"), arch=arch)).missing


def test_a_v100_works_with_cuda_12_and_is_told_so():
    if compiler.version().startswith("12."):
        assert compiler.cubin(KERNEL, 70).startswith(b"\x7fELF")
    else:
        with pytest.raises(BackendError, match="sm_70: install algosel's `cuda12` extra"):
            compiler.cubin(KERNEL, 70)
