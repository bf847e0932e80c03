"""Keeps traces, as opaque bytes, on the server or else in the disk cache.

    with claim(key) as claimed:
        if claimed.trace is None:
            claimed.put(make_trace())

Trouble with storage is never an error: it is a miss, or a put that is lost, and sets `trouble`.
"""

import os
import re
from typing import Self

from kiln import _kiln, errors


class Claim:
    """After a miss, other claimants of the key wait until `put` or the end of the `with` block."""

    trace: bytes | None = None
    """None is a miss."""
    origin: str = ""
    """For a hit: memory, disk, shared, or joined if it waited for another process."""
    trouble: str = ""
    """What went wrong, if anything, as a phrase for the user's report."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._name = os.urandom(16).hex()
        self._process = os.getpid()
        self._is_leased = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_leased:
            self._ask(_kiln.Verb.end_claim)

    def put(self, trace: bytes) -> None:
        """Replaces what is stored, also after a hit, and hands it to those who wait."""
        if len(trace) > _kiln.MAX_TRACE_BYTES:
            self.trouble = f"the trace is larger than {_kiln.MAX_TRACE_BYTES >> 20} MiB"
            self.__exit__()
        else:
            self._ask(_kiln.Verb.put_trace, bytes(trace))

    def _ask(self, verb: _kiln.Verb, trace: bytes = b"") -> None:
        if os.getpid() != self._process:  # A fork leaves its parent's claim alone.
            return
        if not is_enabled():
            self.trouble = "traces are turned off"
            return
        try:
            found, origin, trouble, self._is_leased = _kiln.connection.ask_about_trace(
                verb, self._key, self._name, trace
            )
        except errors.Error as error:
            self.trouble = str(error)
            return
        if origin:
            self.trace, self.origin = found, origin
        self.trouble = trouble or self.trouble


def claim(key: str) -> Claim:
    """Waits while another process traces this key, for up to KILN_TRACE_WAIT seconds."""
    if not re.fullmatch("[0-9a-fA-F]{64}", key):
        raise errors.InvalidError(f"a trace's key is 64 hex digits, not {key!r}")
    claimed = Claim(key)
    claimed._ask(_kiln.Verb.claim_trace)
    return claimed


def is_enabled() -> bool:
    """False under KILN_TRACES=off or KILN_NO_CACHE=1."""
    return _kiln.are_traces_enabled()
