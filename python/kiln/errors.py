"""The exceptions that kiln raises. Each message is one line that names the place and the cause."""


class Error(Exception):
    """The base of them all."""


class InvalidError(Error, ValueError):
    """The graph, option or launch breaks a rule."""


class FaultError(Error, IndexError):
    """A kernel met bad data, such as an out-of-range index. Its outputs are unspecified."""


class IncompatibleError(Error):
    """The kernel or compiler does not suit this machine or this package."""


class BusyError(Error):
    """The service is overloaded. It is worth trying again later."""


class UnavailableError(Error):
    """A server, GPU, library or memory could not be had."""


class DeniedError(Error):
    """Credentials are missing or wrong."""


class InternalError(Error):
    """A bug in kiln, or a compile that ran out of time or memory."""


# As kiln::ErrorCode numbers them.
_BY_CODE = {
    1: InvalidError,
    2: FaultError,
    3: IncompatibleError,
    4: BusyError,
    5: UnavailableError,
    6: DeniedError,
    7: InternalError,
}


def from_code(code: int, message: str) -> Error:
    return _BY_CODE[code](message)
