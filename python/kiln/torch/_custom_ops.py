"""Finds what a custom op puts into a trace, by tracing one call of it and its gradient.

Its name says nothing of that: its fake kernel, its gradient's formula or its composite body may
have been edited, or may read a global.
"""

import contextlib
import itertools
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._collector import collector_paused
from kiln.torch._description import LIBRARIES, Describer, Unstorable, digest, is_library_code

# Which of their functions run depends on what their caches hold.
_TRACERS_OWN = "kiln functorch torchgen sympy mpmath numpy typing_extensions namedtuple"
_KNOWN_CODE = {*LIBRARIES, *_TRACERS_OWN.split(), *sys.stdlib_module_names}


def is_custom(target: Any) -> bool:
    """A `kiln.jit` function or a kernel counts, since it stands for one."""
    if _private.is_op(target):
        return not is_library_code(target)
    return getattr(target, "__module__", None) == "kiln._dynamo"


class CustomOps:
    def __init__(self, describer: Describer, autocasts: list[tuple[Any, ...]]) -> None:
        self.names: set[str] = set()  # Of the custom ops that either pass calls.
        self.behaviours: list[str] = []
        self._describer = describer
        self._autocasts = [None, *dict.fromkeys(autocasts)]  # A call may be within any.
        self._numbers: dict[str, int] = {}

    def number(self, node: fx.Node) -> int:
        """The call's place in `behaviours`. Calls that are alike share one."""
        operands = {x: _private.example_value(x) for x in node.all_input_nodes}
        results = _tensors(_private.example_value(node))
        tensors = _tensors([*operands.values(), *results])
        if any(map(_private.subclass_parts, tensors)):
            raise Unstorable(f"it calls {node.name} on a tensor subclass")
        # A plain call does not reach its rule for `vmap`, or its gradient's own gradient.
        has_gradients = node.graph.find_nodes(op="call_function", target=torch.autograd.grad)
        if has_gradients or any(map(_private.is_transformed, tensors)):
            raise Unstorable(f"it calls {node.name} under a function transform")
        places = {x: f"operand {place}" for place, x in enumerate(operands)}
        is_differentiated = any(y.requires_grad for y in results)
        signature = repr([
            node.target,
            self._describer.value(fx.map_arg((node.args, node.kwargs), places.get)),
            self._describer.result(list(operands.values())),
            is_differentiated,
        ])  # fmt: skip
        if signature not in self._numbers:
            self._numbers[signature] = len(self.behaviours)
            # A result that needs no gradient does not tell which grad mode the call is in.
            modes = itertools.product(self._autocasts, sorted({True, is_differentiated}))
            with _users_code() as code:
                traces = [self._trace(node, operands, is_differentiated, *x) for x in modes]
            self.behaviours.append(digest([traces, sorted(code)]))
        return self._numbers[signature]

    def _trace(
        self,
        node: fx.Node,
        operands: dict[fx.Node, Any],
        is_differentiated: bool,
        autocast: Any,
        grad_mode: bool,
    ) -> Any:
        def both_passes(*values: Any) -> Any:
            given = dict(zip(operands, values, strict=True))
            args, kwargs = fx.map_arg((node.args, node.kwargs), given.get)
            with torch.autocast(*autocast) if autocast else contextlib.nullcontext():
                results = node.target(*args, **kwargs)
            sources, ends = ([x for x in _tensors(y) if x.requires_grad] for y in (values, results))
            if not (is_differentiated and ends):
                return results
            with _private.without_autocast():
                tangents = list(map(torch.empty_like, ends))
                return results, torch.autograd.grad(ends, sources, tangents, allow_unused=True)

        try:
            with _private.rehearsal(), torch.set_grad_enabled(grad_mode):
                module = _private.record_ops(both_passes, _blank(list(operands.values())))
        except Exception as error:
            raise Unstorable(f"{node.name} cannot be traced apart: {error}") from error
        describer = Describer()
        describer.shared = self._describer.shared
        return describer.graph(module.graph, lambda x: self._step(describer, module, x))

    def _step(self, describer: Describer, module: fx.GraphModule, node: fx.Node) -> Any:
        if node.op == "get_attr":  # This refuses a tensor, whose values may change.
            return describer.value(operator.attrgetter(node.target)(module))
        call = node.op == "placeholder" or describer.call(node)
        declaration = is_custom(node.target) and _private.describe_op(node.target)
        if declaration:
            self.names.add(_private.name_of(node.target))
        return call, declaration, describer.result(node.meta.get("val"))


def _tensors(value: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return [x for x in found if isinstance(x, torch.Tensor)]


def _blank(values: list[Any]) -> Any:
    def like(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        options = {"dtype": x.dtype, "device": x.device, "requires_grad": x.requires_grad}
        return torch.empty_strided(x.shape, x.stride(), **options)

    return fx.node.map_aggregate(values, like)


@contextlib.contextmanager
def _users_code() -> Iterator[set[str]]:
    """Digests of the functions that run, which cover the branches that this call does not take."""
    found: set[str] = set()
    imports = 0

    def note(frame: types.FrameType, event: str, _: Any) -> None:
        nonlocal imports
        code, home = frame.f_code, frame.f_globals.get("__name__") or "builtins"
        package = "namedtuple" if home.startswith("namedtuple_") else home.partition(".")[0]
        if code.co_name == "_find_and_load":  # What an import runs, it runs only the first time.
            imports += (event == "call") - (event == "return")
        elif event == "call" and not imports and package not in _KNOWN_CODE:
            literals = [x for x in code.co_consts if not isinstance(x, types.CodeType | frozenset)]
            found.add(digest([code.co_code, code.co_names, literals]))

    previous = sys.getprofile()
    with collector_paused():  # A collection runs finalizers and callbacks, at no fixed time.
        sys.setprofile(note)
        try:
            yield found
        finally:
            sys.setprofile(previous if callable(previous) else None)
