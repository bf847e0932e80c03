"""Talks to the child `kiln agent` process, which holds the C++ SDK and the compiler."""

import json
import os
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
    """Starts the child on demand, and again if it has ended or kiln's settings have changed.

    It holds no lock, so a signal handler may enter it. A request keeps its own child alive.
    """

    def __init__(self) -> None:
        self._child: _kiln.Agent | None = None

    def forget(self) -> None:
        self._child = None

    def exchange(self, request: Sequence[bytes], reply_count: int) -> list[list[bytes]]:
        for _ in range(2):
            child = self._current_child()
            replies = child.ask(request, reply_count)
            if replies is not None:
                return replies
        raise errors.InternalError(f"the kiln program twice gave no answer ({child.ending})")

    def _current_child(self) -> _kiln.Agent:
        child = self._child
        if child is None or not child.is_current:
            child = self._child = _kiln.Agent()
        return child


# By server, the build that this process uses. A new child, also a fork's, carries on with it.
_builds: dict[str, str] = {}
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
    if _builds:
        header["builds"] = _builds.copy()
    request = [json.dumps(header).encode(), *(job.source.data for job in jobs)]
    replies = [
        Reply(json.loads(text), payload)
        for text, payload in _connection.exchange(request, len(jobs))
    ]
    if replies and "builds" in replies[-1].header:
        _builds.update(replies[-1].header["builds"])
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
