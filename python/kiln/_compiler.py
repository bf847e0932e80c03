"""Compiling and inspecting graphs."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kiln import _agent, _frameworks, _kiln, _source, errors
from kiln._agent import Job, Reply
from kiln._source import GraphLike

type Examples = Iterable[Any] | None


@_frameworks.traceable
class Kernel(_frameworks.Launcher):
    """A compiled graph. It is thread-safe, and can be pickled.

    `kernel(*tensors, scalars=[...])` returns a tuple of outputs, in the graph's order and of the
    inputs' kind. `out=` names buffers to write, which may be the inputs themselves. Inputs with new
    strides get a kernel compiled for them, which is remembered.

    On a GPU a call only enqueues, on PyTorch's current stream or on `stream=`. A fault is raised by
    the next call, or by `check()`, which waits.
    """

    key: str
    """The artifact's cache key, in hex."""
    origin: str
    """Where it came from: compiled, joined, memory, disk or shared."""
    fingerprint: str
    """The build of the compiler that made it."""
    fallbacks: int
    """How many graphs had been compiled locally by then, because the service was unreachable."""

    def __init__(self, job: Job | None, options: dict[str, Any], reply: Reply) -> None:
        super().__init__(reply.payload, reply.inputs, reply.outputs)
        self.key = reply.key
        self.origin = reply.origin
        self.fingerprint = reply.fingerprint
        self.fallbacks = reply.fallbacks
        self._reply = reply
        self._job = job
        self._options = options
        self._strides: dict[tuple[int, int], set[int]] = {}  # Those met, by input and axis.

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self.input_names), ", ".join(self.output_names)
        return f"<kiln.Kernel ({inputs}) -> ({outputs}) for {self.target}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._job, self._options, self._reply)

    def _compile_for(self, tensors: tuple[Any, ...]) -> bytes:
        """The launcher calls this when it meets a new layout."""
        if self._job is None:
            raise errors.InvalidError(
                "the inputs' strides are not those that the artifact was compiled for, and a "
                "loaded kernel has no graph to compile again: pass contiguous copies"
            )
        examples = _kiln.describe(tensors)
        for earlier in (self._job.examples or [], examples):
            self._note_strides(earlier)
        for position, example in enumerate(examples):
            axes = range(len(example["strides"]))
            example["varying"] = [len(self._strides.get((position, x), ())) > 1 for x in axes]
        return _agent.ask("compile", self._job._replace(examples=examples), **self._options).payload

    def _note_strides(self, examples: Sequence["_kiln.Example"]) -> None:
        """A stride is compiled in until it changes, and is then bound at launch."""
        for position, example in enumerate(examples):
            for axis, stride in enumerate(example["strides"]):
                if stride > 1:
                    self._strides.setdefault((position, axis), set()).add(stride)


def _restore(job: Job | None, options: dict[str, Any], reply: Reply) -> Kernel:
    """A pickle's code may not suit this CPU or this version of kiln, but its graph always does."""
    try:
        return Kernel(job, options, reply)
    except errors.IncompatibleError:
        if job is None:
            raise
    if options["target"].startswith("host"):
        options = options | {"target": _kiln.resolve_target("host", 0)}
    return Kernel(job, options, _agent.ask("compile", job, **options))


def compile(
    graph: GraphLike,
    target: str | None = None,
    inputs: Examples = None,
    server: str | None = None,
    cache: bool = True,
) -> Kernel:
    """Compiles a graph: a dict or bytes in the JSON format, the path of a file, or a builder.

    `target` is "host", "cuda" or a name such as "cuda:sm_90". It defaults to where the examples
    are, else the host. `inputs` are examples, one for each input: the kernel is specialised to
    their extents and strides. `server` defaults to KILN_SERVER, and without one kiln compiles
    locally. `cache=False` bypasses every cache.
    """
    job = _job(graph, inputs)
    options = {"target": _target(target, [job]), "server": server, "cache": bool(cache)}
    return Kernel(job, options, _agent.ask("compile", job, **options))


def compile_batch(
    graphs: Iterable[GraphLike],
    target: str | None = None,
    inputs: Sequence[Examples] | None = None,
    server: str | None = None,
    cache: bool = True,
    bind: bool = True,
) -> list[Kernel]:
    """Compiles graphs side by side, in one request. `inputs` has examples, or None, for each.

    With `bind=False` the examples give only the strides, and the symbols stay free. If a graph
    fails, the first error is raised once the others are cached.
    """
    graphs = list(graphs)
    if inputs is None:
        inputs = [None] * len(graphs)
    if len(inputs) != len(graphs):
        raise errors.InvalidError(f"there are {len(graphs)} graphs, but {len(inputs)} in inputs=")
    jobs = [_job(graph, examples, bind) for graph, examples in zip(graphs, inputs, strict=True)]
    options = {"target": _target(target, jobs), "server": server, "cache": bool(cache)}
    kernels = []
    for index, outcome in enumerate(_agent.ask_each("compile", jobs, **options)):
        if isinstance(outcome, errors.Error):
            raise type(outcome)(f"graph {index}: {outcome}")
        kernels.append(Kernel(jobs[index], options, outcome))
    return kernels


def compile_artifact(
    graph: GraphLike,
    target: str | None = None,
    inputs: Examples = None,
    server: str | None = None,
    cache: bool = True,
) -> bytes:
    """Like `compile`, but returns the bytes that `load` takes, on any machine of that target."""
    job = _job(graph, inputs)
    target = _target(target, [job])
    return _agent.ask("compile", job, target=target, server=server, cache=bool(cache)).payload


def load(artifact: bytes | str | os.PathLike[str]) -> Kernel:
    """Loads what `compile_artifact` or `kiln compile --output` made, with no compiler.

    An artifact holds machine code, so it must be trusted. It holds no names: the inputs are `in0`,
    `in1` and so on, and the outputs start at `out0`.
    """
    if isinstance(artifact, str | os.PathLike):
        path = os.fspath(artifact)
        data = _source.read_bytes(path, "artifact")
        try:
            return load(data)
        except errors.Error as error:
            raise type(error)(f"{path}: {error}") from None
    if not isinstance(artifact, bytes):
        raise errors.InvalidError(f"an artifact is bytes or a path, not {type(artifact).__name__}")
    inputs, outputs = _kiln.count_tensors(artifact)
    names = [f"in{i}" for i in range(inputs)], [f"out{i}" for i in range(outputs)]
    return Kernel(None, {}, Reply(artifact, *names))


def explain(
    graph: GraphLike,
    target: str | None = None,
    inputs: Examples = None,
    server: str | None = None,
    *,
    passes: bool = False,
    ir: bool = False,
    code: bool = False,
    picture: bool = False,
) -> str:
    """The canonical graph, the key's parts, and the kernels with the bytes that each moves.

    `passes` adds the program after each of the compiler's passes. `ir` and `code` add each
    kernel's IR and its LLVM IR or CUDA C++. `picture` gives Graphviz source instead.
    """
    job = _job(graph, inputs)
    parts = {"passes": bool(passes), "ir": bool(ir), "code": bool(code), "picture": bool(picture)}
    reply = _agent.ask("explain", job, target=_target(target, [job]), server=server, **parts)
    return reply.payload.decode()


def canonical_hash(graph: GraphLike, inputs: Examples = None) -> str:
    """The hex hash of the canonical graph, which is the same on every machine and target."""
    return _agent.ask("hash", _job(graph, inputs)).payload.decode()


def grad(graph: GraphLike, wrt: str | Iterable[str], inputs: Examples = None) -> dict[str, Any]:
    """The backward graph, in the JSON format, for the float inputs that `wrt` names.

    Its inputs are the graph's, then a cotangent `d_<name>` for each float output. Its outputs are
    `grad_<name>` for each name in `wrt`. Only a region needs `inputs`, for their types.
    """
    names = [wrt] if isinstance(wrt, str) else list(wrt)
    if not all(isinstance(name, str) for name in names):
        raise errors.InvalidError("wrt takes the names of inputs")
    reply = _agent.ask("grad", _job(graph, inputs, bind=False), wrt=names)
    backward: dict[str, Any] = json.loads(reply.payload)
    return backward


def _job(graph: GraphLike, inputs: Examples, bind: bool = True) -> Job:
    source = _source.read(graph)
    if inputs is None:
        return Job(source)
    if isinstance(inputs, Mapping):
        raise errors.InvalidError("inputs= takes a list of examples, in the order of the graph's")
    if hasattr(inputs, "__dlpack__"):
        inputs = [inputs]
    return Job(source, _kiln.describe(tuple(inputs)), bind)


def _target(target: str | None, jobs: Sequence[Job]) -> str:
    examples = (example for job in jobs for example in job.examples or ())
    gpu = next((example["gpu"] for example in examples if example["gpu"] is not None), None)
    if target is None:
        target = "host" if gpu is None else "cuda"
    elif isinstance(target, list | tuple) or hasattr(target, "__dlpack__"):
        raise errors.InvalidError("the second argument is the target: pass examples as inputs=")
    return _kiln.resolve_target(str(target), gpu or 0)
