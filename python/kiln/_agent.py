"""Talks to the child `kiln agent` process, which holds the C++ SDK and the compiler."""

import json
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from kiln import _kiln, errors
from kiln._source import Source


class Job(NamedTuple):
    source: Source
    examples: "list[_kiln.Example] | None" = None  # They give the strides.
    bind: bool = False  # Whether they also fix the symbols.


class Reply(NamedTuple):
    header: dict[str, Any]
    payload: bytes


class _Connection:
    """Starts the child on demand, and again if it has died or kiln's settings have changed."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._child: _kiln.Agent | None = None
        self._settings = b""

    def exchange(self, request: Sequence[bytes], reply_count: int) -> list[list[bytes]]:
        with self._lock:
            for _ in range(2):
                child = self._take_child()
                replies = _converse(child, request, reply_count)
                if replies is not None:
                    self._child = child
                    return replies
                ending = child.stop()
        raise errors.InternalError(f"the kiln program ended twice without an answer ({ending})")

    def _take_child(self) -> _kiln.Agent:
        child, self._child = self._child, None
        settings = _kiln.settings()
        if child is None or settings != self._settings:
            child, self._settings = _kiln.Agent(), settings
        return child


def _converse(child: _kiln.Agent, request: Sequence[bytes], count: int) -> list[list[bytes]] | None:
    try:
        replies: list[list[bytes]] = []
        if child.send(request):
            while len(replies) < count and (reply := child.receive()) is not None:
                replies.append(reply)
        return replies if len(replies) == count else None
    except BaseException:
        child.stop()  # After Ctrl-C, no late reply may pass for the next request's.
        raise


_connection = _Connection()
os.register_at_fork(after_in_child=_connection.forget)


def ask_each(verb: str, jobs: Sequence[Job], **options: Any) -> list[Reply | errors.Error]:
    """One outcome for each job, in order."""
    if not isinstance(options.get("server"), str | None):
        raise errors.InvalidError('server= takes a string: "HOST:PORT" or "unix:PATH"')
    graphs = [
        {"region": job.source.is_region, "examples": job.examples, "bind": job.bind} for job in jobs
    ]
    header = {"abi": _kiln.ARTIFACT_ABI, "verb": verb, "graphs": graphs, **options}
    request = [json.dumps(header).encode(), *(job.source.data for job in jobs)]
    replies = [
        Reply(json.loads(text), payload)
        for text, payload in _connection.exchange(request, len(jobs))
    ]
    replies.sort(key=lambda reply: reply.header["index"])
    return [_outcome(job, reply) for job, reply in zip(jobs, replies, strict=True)]


def ask(verb: str, job: Job, **options: Any) -> Reply:
    (outcome,) = ask_each(verb, [job], **options)
    if isinstance(outcome, errors.Error):
        raise outcome
    return outcome


def _outcome(job: Job, reply: Reply) -> Reply | errors.Error:
    if "error" not in reply.header:
        return reply
    place = f"{job.source.path}: " if job.source.path else ""
    return errors.from_code(reply.header["error"], place + reply.header["message"])
