"""Writes the Python function that runs a schedule.

Every tensor that ATen or the caller sees has the strides that PyTorch traced. So a chain of views
is one `_reinterpret` of its base, and costs nothing at all if only regions use it.
"""

import keyword
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._export import Export, Request, Scalar, Wrapped
from kiln.torch._placement import Placement, fake, is_update, storage_of
from kiln.torch._regions import Region
from kiln.torch._runtime import draws_as_aten
from kiln.torch._sizes import SYMBOLIC, expression, memory_order, row_major_strides, same

aten = torch.ops.aten

# These bindings take microseconds less than torch.ops, and their results are always row-major.
_PRODUCTS = {aten.mm.default: "mm", aten.addmm.default: "addmm", aten.bmm.default: "bmm"}

# These address their first argument's memory directly, so they see its layout.
_STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


class Code:
    """`source` defines `run(inputs)`, which empties the list, so that inputs are freed early.

    It needs the runtime's globals, `constants`, and `_kernel0`, `_kernel1`, ... for `requests`.
    """

    def __init__(
        self, module: fx.GraphModule, placement: Placement, steps: Sequence[fx.Node | Region]
    ) -> None:
        self.constants: dict[str, Any] = {}
        self.requests: dict[Request, list[Region]] = {}
        self._module = module
        self._placement = placement
        self._prelude: dict[str, str] = {}  # Globals, by the code that gives each.
        self._lines: list[list[str]] = []  # For each step.
        self._last_use: dict[str, int] = {}
        self._checked: set[fx.Node] = set()
        self._returned: set[fx.Node] = set()  # A view among these has a variable.

        self._start(module.graph.find_nodes(op="placeholder"))
        for step in steps:
            self._lines.append([])
            if isinstance(step, Region):
                self._launch(step)
            else:
                self._call(step)
        for name, step_number in self._last_use.items():
            if step_number < len(steps):
                self._lines[step_number].append(f"del {name}")
        header = [f"{name} = {code}" for code, name in self._prelude.items()]
        body = [f"    {line}" for lines in self._lines for line in lines]
        self.source = "\n".join([*header, "def run(_inputs):", *body, ""])

    def _start(self, inputs: Sequence[fx.Node]) -> None:
        self._lines.append([])
        self._emit(f"[{', '.join(map(self._variable, inputs))}] = _inputs")
        self._emit("_inputs.clear()")
        symbols = defaultdict(list)
        for symbol, (node, code) in self._placement.symbols.items():
            symbols[node].append((symbol, code))
        for node in dict.fromkeys([*inputs, *self._placement.prologue]):
            if node.op != "placeholder":
                self._call(node)
            for symbol, code in symbols[node]:
                self._emit(f"{symbol} = {self._variable(node)}{code}")

    def _call(self, node: fx.Node) -> None:
        if node.op == "output":
            self._return(node)
            return
        if node.target in _STRIDED:
            self._check_strides(self._placement.base(node.all_input_nodes[0]))
        if node.op == "get_attr":
            code = self._constant(operator.attrgetter(node.target)(self._module))
        elif node.target is operator.getitem:
            code = f"{self._spell(node.args[0])}[{self._spell(node.args[1])}]"
        elif node.target is aten._local_scalar_dense.default:
            code = f"{self._spell(node.args[0])}.item()"
        else:
            keywords = [self._keyword(name, value) for name, value in node.kwargs.items()]
            code = f"{self._callee(node)}({', '.join([*map(self._spell, node.args), *keywords])})"
        self._emit(f"{self._variable(node)} = {code}")

    def _return(self, output: fx.Node) -> None:
        """Tensors that share memory share a version, so that autograd sees a write to any."""
        inputs = output.graph.find_nodes(op="placeholder")
        owners = {storage_of(node): node for node in reversed(inputs)}
        for node in output.all_input_nodes:
            owner = owners.setdefault(storage_of(node), node)
            is_own = owner is node or node.op == "placeholder" or is_update(node)
            if not is_own and storage_of(node) is not None:
                code = f"_with_version({self._spell(node)}, {self._variable(owner)})"
                self._emit(f"{self._variable(node)} = {code}")
            elif node in self._placement.views:
                self._emit(f"{self._variable(node)} = {self._view(node)}")
            self._returned.add(node)
        self._emit(f"return {self._spell(output.args[0])}")

    def _keyword(self, name: str, value: Any) -> str:
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        return f"{name}={self._spell(value)}" if is_plain else f"**{self._spell({name: value})}"

    def _callee(self, node: fx.Node) -> str:
        is_draw = node.target is aten.bernoulli.p and fake(node).is_cpu and not node.kwargs
        if is_draw and fake(node).dtype == torch.bool and draws_as_aten():
            return "_draw_mask"
        if node.target in _PRODUCTS:
            code = f"torch.{_PRODUCTS[node.target]}"
        elif _private.is_op(node.target):
            code = f"operator.attrgetter({str(node.target)!r})(torch.ops)"
        elif getattr(node.target, "__module__", None) == "_operator":
            code = f"operator.{node.target.__name__}"
        else:
            return self._constant(node.target)
        return self._prelude.setdefault(code, f"op_{node.name}")

    def _launch(self, region: Region) -> None:
        export = Export(self._placement, region)
        self.requests.setdefault(export.request, []).append(region)
        kernel = f"_kernel{list(self.requests).index(export.request)}"
        arguments = [self._variable(node) for node in export.inputs]
        if export.scalars:
            arguments.append(f"scalars=[{', '.join(map(self._scalar, export.scalars))}]")
        # With no input to follow, a kernel would not know where to allocate.
        if any(map(is_update, region.outputs)) or not export.inputs:
            arguments.append(f"out=[{', '.join(map(self._destination, region.outputs))}]")
        results = ", ".join(map(self._variable, region.outputs))
        self._emit(f"[{results}] = {kernel}({', '.join(arguments)})")
        for node in region.outputs:
            self._dress(node)

    def _scalar(self, source: Scalar) -> str:
        if isinstance(source, Wrapped):
            return f"(k if (k := {self._spell(source.number)}) < 2**63 else k - 2**64)"
        is_tensor = isinstance(source, fx.Node) and not self._placement.is_number(source)
        return self._spell(source) + (".item()" if is_tensor else "")

    def _destination(self, node: fx.Node) -> str:
        tensor = fake(node)
        order = memory_order(tensor) or range(tensor.dim())
        shape = [tensor.shape[axis] for axis in order]
        if not is_update(node):
            return self._empty(shape, tensor.dtype, tensor.device)
        target = node.all_input_nodes[0]
        if list(order) == sorted(order):
            return self._variable(target)
        return self._reinterpreted(target, shape, row_major_strides(shape))

    def _dress(self, node: fx.Node) -> None:
        """Gives a kernel's row-major output the dtype and strides that PyTorch expects."""
        tensor = fake(node)
        name = self._variable(node)
        if is_update(node):
            if node.users:
                self._emit(f"{name} = {self._variable(node.all_input_nodes[0])}")
            return
        if tensor.dtype == torch.bool:
            self._emit(f"{name} = {name}.view(torch.bool)")
        is_row_major = all(map(same, tensor.stride(), row_major_strides(tensor.shape)))
        if not is_row_major and memory_order(tensor) is not None:
            self._emit(f"{name} = {self._reinterpreted(node, tensor.shape, tensor.stride())}")

    def _view(self, node: fx.Node) -> str:
        base = self._placement.base(node)
        self._check_strides(base)
        offset = fake(node).storage_offset() - fake(base).storage_offset()
        return self._reinterpreted(base, fake(node).shape, fake(node).stride(), offset)

    def _check_strides(self, base: fx.Node) -> None:
        is_trusted = self._placement.is_computed(base) or base.target in _PRODUCTS
        if not is_trusted and base not in self._checked:
            self._checked.add(base)
            name, strides = self._variable(base), self._spell(fake(base).stride())
            self._emit(f"if {name}.stride() != {strides}: {name} = _restride({name}, {strides})")

    def _reinterpreted(
        self, base: fx.Node, shape: Sequence[Any], strides: Sequence[Any], offset: Any = 0
    ) -> str:
        geometry = ", ".join(map(self._spell, (tuple(shape), tuple(strides), offset)))
        return f"_reinterpret({self._variable(base)}, {geometry})"

    def _empty(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> str:
        options = f"dtype={dtype}, device={self._spell(device)}"
        return f"torch.empty({self._spell(tuple(shape))}, {options})"

    def _spell(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            if self._placement.is_number(value) and value not in self._placement.prologue:
                return self._spell(fake(value))
            is_implicit = value in self._placement.views and value not in self._returned
            return self._view(value) if is_implicit else self._variable(value)
        if isinstance(value, (*SYMBOLIC, sympy.Basic)):
            return _private.python_code(expression(value))
        if isinstance(value, list):
            return f"[{', '.join(map(self._spell, value))}]"
        if isinstance(value, tuple):
            return f"({''.join(f'{self._spell(item)}, ' for item in value).rstrip()})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key!r}: {self._spell(x)}' for key, x in value.items())}}}"
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        return self._constant(value)

    def _constant(self, value: Any) -> str:
        name = f"_constant{len(self.constants)}"
        self.constants[name] = value
        return name

    def _variable(self, node: fx.Node) -> str:
        name = f"v_{node.name}"  # An op of the user's could have the name of any global.
        self._last_use[name] = len(self._lines) - 1
        return name

    def _emit(self, line: str) -> None:
        self._lines[-1].append(line)
