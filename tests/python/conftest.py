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
