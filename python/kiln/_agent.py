"""Asks the child `kiln agent` process, which holds the C++ SDK and the compiler."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kiln import _kiln, errors
from kiln._source import Source

_connection = _kiln.connection


class Job(NamedTuple):
    source: Source
    examples: "list[_kiln.Example] | None" = None  # They give the strides.
    bind: bool = False  # Whether they also fix the symbols.


class Reply(NamedTuple):
    """Only a compile gives more than a payload."""

    payload: bytes
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    key: str = ""
    origin: str = ""
    fingerprint: str = ""
    fallbacks: int = 0


def ask_each(verb: str, jobs: Sequence[Job], **options: Any) -> list[Reply | errors.Error]:
    """One outcome for each job, in order."""
    if not isinstance(options.get("server"), str | None):
        raise errors.InvalidError('server= takes a string: "HOST:PORT" or "unix:PATH"')
    outcomes = _connection.ask(_kiln.Verb[verb], tuple(jobs), **options)
    return [_outcome(job, fields) for job, fields in zip(jobs, outcomes, strict=True)]


def ask(verb: str, job: Job, **options: Any) -> Reply:
    (outcome,) = ask_each(verb, [job], **options)
    if isinstance(outcome, errors.Error):
        raise outcome
    return outcome


def _outcome(job: Job, fields: tuple[Any, ...]) -> Reply | errors.Error:
    if isinstance(fields[0], bytes):
        return Reply(*fields)
    code, message = fields
    place = f"{job.source.path}: " if job.source.path else ""
    return errors.from_code(code, place + message)
