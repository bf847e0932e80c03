from types import SimpleNamespace

import numpy as np
import pytest

import kiln


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("traces")))
        for variable in ("KILN_SERVER", "KILN_CACHE_DIR"):
            patch.delenv(variable, raising=False)
        yield


@pytest.fixture(scope="session")
def gpu():
    """Skips the test on a machine with no GPU."""
    try:
        kiln.to_gpu([0])
    except kiln.UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def require_target(request):
    """A function that skips the test unless this machine can run a target's code."""

    def require(target):
        if target == "cuda":
            request.getfixturevalue("gpu")
        elif target.startswith("host:") and target > kiln._kiln.resolve_target("host", 0):
            pytest.skip(f"this CPU is older than {target}")

    return require


@pytest.fixture(params=["host", "cuda"])
def backend(request):
    """A target, with `put` and `get` to copy NumPy arrays to its tensors and back."""
    if request.param == "host":
        return SimpleNamespace(target="host", put=np.copy, get=np.asarray)
    request.getfixturevalue("gpu")
    torch = pytest.importorskip("torch")  # Its tensors have views.
    return SimpleNamespace(
        target="cuda", put=lambda x: torch.tensor(x, device="cuda"), get=lambda x: x.cpu().numpy()
    )


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """A device of PyTorch's, with nothing compiled for it yet."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    torch.compiler.reset()
    torch.manual_seed(0)
    pytest.importorskip("kiln.torch").report(clear=True)
    return request.param
