import platform

import pytest
from gpu import emulator

import plait as pt


def _find():
    try:
        return pt.context().find("GPU:0"), None
    except pt.errors.NotFound as error:
        return None, str(error)


@pytest.fixture(scope="module")
def real_gpu():
    device, reason = _find()
    return device or pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture(scope="module")
def gpu():
    """A real GPU if there is one, else the emulator."""
    device, reason = _find()
    if device is None and platform.libc_ver()[0] != "glibc":
        pytest.skip(f"needs a GPU, or glibc for the emulator: {reason}")
    with pytest.MonkeyPatch.context() as patch:
        yield device or emulator.install(patch)
