from types import SimpleNamespace

import numpy as np
import pytest

import kiln


def pytest_addoption(parser):
    parser.addoption(
        "--simulated-elements",
        type=float,
        default=1e7,
        help="skip a simulated launch that has a larger tensor",
    )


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
def element_cost():
    """How many elements each counts as, in a simulated launch. Tests of products override it."""
    return 1


@pytest.fixture
def simulator(request, monkeypatch, element_cost):
    """Lets `kiln.compile` take a simulated target. A launch that is beyond it skips the test."""
    simulator = pytest.importorskip("tests.simulator")  # A pack for a GPU leaves it out.
    launch = simulator.Kernel._launch

    def launch_or_skip(kernel, simulation, inputs, outputs, scalars):
        largest = max(x.size for x in (*inputs, *outputs))
        if largest * element_cost > request.config.option.simulated_elements:
            pytest.skip("a tensor is larger than --simulated-elements")
        try:
            launch(kernel, simulation, inputs, outputs, scalars)
        except simulator.Unsupported as error:
            pytest.skip(str(error))

    monkeypatch.setattr(simulator.Kernel, "_launch", launch_or_skip)
    for name in ("compile", "compile_batch", "explain"):
        monkeypatch.setattr(kiln, name, getattr(simulator, name))


@pytest.fixture
def require_target(request):
    """A function that skips the test unless this machine can run a target's code."""

    def require(target):
        if target == "cuda":
            request.getfixturevalue("gpu")
        elif target.startswith("simulated:"):
            request.getfixturevalue("simulator")
        elif target.startswith("host:"):
            own = kiln._kiln.resolve_target("host", 0)
            if target > own or target.split("-")[0] != own.split("-")[0]:
                pytest.skip(f"this CPU cannot run {target}")

    return require


@pytest.fixture(params=["host", "cuda", "simulated:sm_90"])
def backend(request, require_target):
    """A target, with `put` and `get` to copy NumPy arrays to its tensors and back."""
    require_target(request.param)
    if request.param != "cuda":
        return SimpleNamespace(target=request.param, put=np.copy, get=np.asarray)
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
