"""Runs cases through kiln, in a process that may crash, and compares the results."""

import ctypes
import faulthandler
import json
import mmap
import multiprocessing
import subprocess
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .bounds import Bounds
from .cases import Case
from .tensors import STORAGE, Tensor

SECONDS_FOR_A_CASE = 60
GUARD_BYTES = 128
POISON = 0x5A


class Failure(NamedTuple):
    kind: str
    detail: str


class Judge:
    def __init__(self, target: str) -> None:
        self._target = target
        self.schedule_seed: int | None = None  # Draws the schedules, in place of the cost model.
        self._process = None

    def close(self) -> None:
        if self._process:
            self._process.shutdown()
        self._process = None

    def check(self, case: Case) -> Failure | None:
        """Raises Undetermined or Fault if the case cannot be judged."""
        bounds = case.bounds()
        expected = {name: bounds[name] for name in case.graph["outputs"]}
        types = {name: (x.dtype, x.shape) for name, x in expected.items()}
        self._process = self._process or ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        )
        try:
            outcome = self._process.submit(
                _run, case, types, self._target, self.schedule_seed
            ).result()
        except BrokenExecutor:
            self.close()
            return Failure("crash", "the process died or hung")
        if isinstance(outcome, Failure):
            if self._target.startswith("cuda"):
                self.close()  # A bad access breaks CUDA for the rest of a process.
            return outcome
        for (name, bound), got in zip(expected.items(), outcome, strict=True):
            if detail := _compare(bound, got):
                return Failure("wrong", f"{name}: {detail}")
        return None


def _compare(expected: Bounds, got: np.ndarray) -> str | None:
    if (got.dtype, got.shape) != (STORAGE[expected.dtype], expected.shape):
        return f"is {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}"
    with np.errstate(all="ignore"):
        values = Tensor.of(expected.dtype, got).data
        wrong = np.flatnonzero(expected.rejects(values))
    if wrong.size == 0:
        return None
    first, last = (tuple(map(int, np.unravel_index(i, got.shape))) for i in wrong[[0, -1]])
    return (
        f"{wrong.size} of {got.size} elements of {list(got.shape)}, from {list(first)} to "
        f"{list(last)}; got {values[first]}, want {expected.low[first]} .. {expected.high[first]}"
    )


def _fenced(x: np.ndarray, at_end: bool) -> np.ndarray:
    """A copy with an unreadable page just after it, or just before."""
    page = mmap.PAGESIZE
    end = page + -(-x.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, end + page), np.uint8)
    for fence in (0, end):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = end - x.nbytes if at_end else page
    copy = memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def _laid_out(x: np.ndarray, layout: str | None, fence_at_end: bool) -> np.ndarray:
    if layout is None or x.ndim == 0 or x.size == 0:
        return _fenced(x, fence_at_end)
    if layout == "transposed":
        return _fenced(x.T, fence_at_end).T
    if layout == "broadcast":
        for axis in range(x.ndim):
            stretched = np.broadcast_to(np.take(x, [0], axis), x.shape)
            if stretched.tobytes() == x.tobytes():
                return stretched
        return x
    *rest, last = x.shape
    if layout == "misaligned":
        view = np.zeros(x.size + 1, x.dtype)[1:].reshape(x.shape)
    elif layout == "every_other":
        view = np.zeros((*rest, 2 * last), x.dtype)[..., ::2]
    else:
        view = np.zeros((*rest, last + 3), x.dtype)[..., :last]
    view[...] = x
    return view


def _guarded(dtype: str, shape: tuple) -> tuple[np.ndarray, list[np.ndarray]]:
    """A poisoned, aligned array, and the bytes around it."""
    size = np.dtype(STORAGE[dtype]).itemsize * int(np.prod(shape))
    memory = np.full(size + 3 * GUARD_BYTES, POISON, np.uint8)
    start = GUARD_BYTES + -memory.ctypes.data % GUARD_BYTES
    array = memory[start : start + size].view(STORAGE[dtype]).reshape(shape)
    return array, [memory[:start], memory[start + size :]]


def _compile(graph: dict, target: str, examples, seed: int | None):
    import kiln

    if target.startswith("simulated"):
        from tests import simulator

        return simulator.Kernel(graph, target, examples, seed)
    if seed is None:
        return kiln.compile(graph, target, examples, cache=False)
    return compile_steered(graph, target, "--seed", str(seed))


def compile_steered(graph: dict, target: str, *arguments: str):
    """With the schedules that `schedules_bench force` takes from the arguments."""
    import kiln

    program = Path(kiln.__file__).parents[2] / "bin/schedules_bench"
    target = kiln._kiln.resolve_target(target, 0)
    command = [program, "--target", target, "force", *arguments]
    done = subprocess.run(command, input=json.dumps(graph).encode(), capture_output=True)
    if done.returncode != 0:
        raise kiln.Error(f"status {done.returncode}: {done.stderr.decode()}")
    return kiln._kiln.Launcher(done.stdout, [x["name"] for x in graph["inputs"]], graph["outputs"])


def _run(case: Case, types: dict, target: str, seed: int | None) -> list[np.ndarray] | Failure:
    import kiln

    faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)
    on_gpu = target.startswith("cuda")
    fence_at_end = len(case.graph["nodes"]) % 4 != 0
    # An artifact takes only the layouts that it was compiled for.
    layouts = case.layouts if seed is None or target.startswith("simulated") else {}
    inputs = {
        name: _laid_out(x.stored(), layouts.get(name), fence_at_end)
        for name, x in case.inputs.items()
    }
    guarded = {name: _guarded(*output) for name, output in types.items()}
    outputs = {name: array for name, (array, _) in guarded.items()}
    try:
        if on_gpu:
            inputs = {name: kiln.to_gpu(x) for name, x in inputs.items()}
            outputs = {name: kiln.to_gpu(y) for name, y in outputs.items()}
        outputs |= {output: inputs[name] for output, name in case.in_place.items()}
        examples = inputs.values() if case.bind else None
        kernel = _compile(case.hinted_graph(), target, examples, seed)
        results = kernel(*inputs.values(), scalars=case.scalars, out=list(outputs.values()))
        kernel.check()
        if any((guard != POISON).any() for _, guards in guarded.values() for guard in guards):
            return Failure("overrun", "the kernel wrote outside an output")
        return [kiln.to_numpy(y) if on_gpu else y for y in results]
    except kiln.Error as error:
        return Failure(type(error).__name__, str(error))
    finally:
        faulthandler.cancel_dump_traceback_later()
