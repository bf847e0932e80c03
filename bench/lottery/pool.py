"""Runs cases in worker processes, which compile side by side and then time one at a time."""

import contextlib
import importlib
import multiprocessing
import sys
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

from cases import Record, Settings

# What timing one case is taken to cost, until some have been timed.
_SECONDS_TO_TIME = {"cuda": 0.2, "cpu": 1.0}
# With less than this left for it, a case would hardly compile.
_SECONDS_TO_COMPILE = 3.0
# A request that takes this many of a form's time limits is stuck where no signal reaches it.
_TIMEOUTS_TO_HANG = 4


class Failure(Exception):
    """A request raised an error."""


class _Loss(Failure):
    """A request cost its process."""


def _serve(settings: Settings, connection: Connection) -> None:
    worker = importlib.import_module("worker").Worker(settings)  # Only here is PyTorch imported.
    try:
        while True:
            method, arguments = connection.recv()
            try:
                reply = getattr(worker, method)(*arguments)
            except Exception as error:
                reply = Failure(worker.survive(method, error))
            if method != "measure":  # Others wait for that one. The turn ends with a release.
                worker.release_memory()
            connection.send(reply)
    except SystemExit as reason:
        connection.send(_Loss(str(reason)))
    except EOFError:
        return


class _Process:
    """The parent's end of a worker."""

    def __init__(self, settings: Settings, patience: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(settings, theirs))
        self._process.start()
        theirs.close()
        self._patience = patience
        self.prepared: list[str] = []
        self.request: tuple[Any, ...] = ()  # The one that is not answered yet.
        self.ask("start")

    def ask(self, method: str, *arguments: Any) -> None:
        self.request, self._hangs_at = (method, *arguments), time.time() + self._patience
        with contextlib.suppress(OSError):  # `reply` reports a process that has died.
            self.connection.send((method, arguments))

    def is_done(self) -> bool:
        is_alive = self._process.is_alive()
        return self.connection.poll() or not is_alive or time.time() > self._hangs_at

    def reply(self) -> Any:
        """The answer or a Failure, once `is_done`."""
        self.request = ()
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        self._process.join(1)
        status = self._process.exitcode
        return _Loss("it hung" if status is None else f"its process ended with status {status}")

    def stop(self) -> None:
        self._process.kill()


class Pool:
    """`deadline` is a time of day, and `timeout` the seconds in which one form must compile."""

    def __init__(self, settings: Settings, jobs: int, timeout: float, deadline: float) -> None:
        self.machine: Record = {}
        self.bandwidth: float | None = None
        self._settings = settings
        self._jobs = jobs
        self._timeout = timeout
        self._deadline = deadline
        self._seconds_to_time = _SECONDS_TO_TIME[settings.device]
        self._processes: list[_Process] = []
        self._waiting: deque[str] = deque()

    def run(
        self, names: Iterable[str], without_peers: Collection[str]
    ) -> Iterator[tuple[str, Record | Failure]]:
        """Each case's outcome, as it comes. Those that the deadline overtakes are left out.

        There is one round, unless a crash returns cases to the queue or timing leaves time over.
        """
        self._waiting.extend(names)
        try:
            while self._waiting and self._jobs and self._cutoff() > self._compiled_by():
                yield from self._compile(without_peers)
                yield from self._time()
        except TimeoutError:
            return
        finally:
            for process in self._processes:
                process.stop()

    def _compiled_by(self) -> float:
        return time.time() + _SECONDS_TO_COMPILE

    def _cutoff(self) -> float:
        """When compiling must end, to leave time for timing."""
        cases = sum(len(process.prepared) + 1 for process in self._processes)
        return self._deadline - cases * self._seconds_to_time

    def _compile(self, without_peers: Collection[str]) -> Iterator[tuple[str, Failure]]:
        while True:
            if self._cutoff() > self._compiled_by():
                self._hand_out(without_peers)
            if not (busy := [process for process in self._processes if process.request]):
                return
            process = self._next_done(busy)
            method, *arguments = process.request
            reply = self._reply(process)
            if method == "start":
                self._note_start(process, reply)
            elif isinstance(reply, Failure):
                yield arguments[0], reply
            elif reply is None:
                self._waiting.append(arguments[0])
            else:
                process.prepared.append(arguments[0])

    def _hand_out(self, without_peers: Collection[str]) -> None:
        for process in self._processes:
            if self._waiting and not process.request:
                name = self._waiting.popleft()
                with_peers = name not in without_peers
                process.ask("prepare", name, with_peers, self._timeout, self._cutoff())
        starting = sum(process.request[:1] == ("start",) for process in self._processes)
        for _ in range(min(self._jobs - len(self._processes), len(self._waiting) - starting)):
            self._processes.append(_Process(self._settings, _TIMEOUTS_TO_HANG * self._timeout))

    def _note_start(self, process: _Process, reply: Record | Failure) -> None:
        if not isinstance(reply, Failure):
            self.machine = reply
            return
        print(f"a worker could not start: {reply}", file=sys.stderr)
        self._jobs -= 1
        self._retire(process)

    def _time(self) -> Iterator[tuple[str, Record | Failure]]:
        start, timed = time.time(), 0
        for process in list(self._processes):
            if process.prepared and self.bandwidth is None:
                reply = self._call(process, "bandwidth")
                self.bandwidth = None if isinstance(reply, Failure) else reply
            while process.prepared:
                name = process.prepared.pop()
                yield name, self._call(process, "measure", name)
                timed += 1
            if process in self._processes:
                self._call(process, "release_memory")
        if timed:
            self._seconds_to_time = (time.time() - start) / timed

    def _call(self, process: _Process, method: str, *arguments: Any) -> Any:
        process.ask(method, *arguments)
        return self._reply(self._next_done([process]))

    def _next_done(self, busy: list[_Process]) -> _Process:
        while time.time() < self._deadline:
            wait([process.connection for process in busy], timeout=0.2)
            if done := [process for process in busy if process.is_done()]:
                return done[0]
        raise TimeoutError

    def _reply(self, process: _Process) -> Any:
        reply = process.reply()
        if isinstance(reply, _Loss):
            self._retire(process)
        return reply

    def _retire(self, process: _Process) -> None:
        """The cases that it had compiled go back to the queue."""
        process.stop()
        self._waiting.extend(process.prepared)
        process.prepared.clear()
        self._processes = [other for other in self._processes if other is not process]
