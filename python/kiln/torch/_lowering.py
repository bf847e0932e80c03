"""Turns a schedule of FX nodes and regions into steps.

Every tensor that ATen or the caller sees has the strides that PyTorch traced. So a chain of views
is one view of its base, and costs nothing at all if only regions use it.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._codegen import BINDINGS, CONSTANTS
from kiln.torch._export import Export, Scalar, Wrapped
from kiln.torch._placement import Placement, fake, is_update, storage_of
from kiln.torch._plan import Request
from kiln.torch._products import joins_products
from kiln.torch._regions import Region
from kiln.torch._runtime import draws_as_aten
from kiln.torch._sizes import SYMBOLIC, expression, memory_order, row_major_strides, same
from kiln.torch._steps import (
    FUNCTIONS,
    Assign,
    Formula,
    Invoke,
    Launch,
    Local,
    Op,
    Operand,
    Pass,
    Restride,
    Step,
    Symbol,
    Variable,
    parse_formula,
)

aten = torch.ops.aten

# These address their first argument's memory directly, so they see its layout.
_STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)

_HOMES = {"_operator": "operator.", "builtins": "", "math": "math.", "torch": "torch."}


class Lowering:
    """A launch in `body` names its kernel by the position in `requests`."""

    def __init__(
        self, module: fx.GraphModule, placement: Placement, schedule: Sequence[fx.Node | Region]
    ) -> None:
        self.requests: dict[Request, list[Region]] = {}
        self._module = module
        self._placement = placement
        self._steps: list[Step] = []
        self._checked: set[fx.Node] = set()
        self._returned: set[fx.Node] = set()  # A view among these has a variable.

        inputs, output = module.graph.find_nodes(op="placeholder"), module.graph.output_node()
        self._symbols = defaultdict(list)
        for symbol, (node, query) in (placement.symbols | placement.late_symbols).items():
            self._symbols[node].append((symbol, query))
        for node in dict.fromkeys([*inputs, *placement.prologue]):
            self._run(node)
        for item in schedule:
            if isinstance(item, Region):
                self._launch(item)
            elif item is not output:
                self._run(item)
        result = self._result(output)
        self.body = Pass(tuple(map(_variable, inputs)), tuple(self._steps), result)

    def _run(self, node: fx.Node) -> None:
        if node.op != "placeholder":
            self._call(node)
        for symbol, query in self._symbols[node]:
            source = _variable(node)
            value = Formula(query[0], (source, *query[1:])) if query else source
            self._steps.append(Assign(Symbol(str(symbol)), value))

    def _call(self, node: fx.Node) -> None:
        if node.target in _STRIDED:
            self._check_strides(self._placement.base(node.all_input_nodes[0]))
        if node.op == "get_attr":
            self._assign(node, self._operand(operator.attrgetter(node.target)(self._module)))
        elif op := _formula_op(node):
            self._assign(node, Formula(op, self._operand(node.args)))
        elif any(map(joins_products, node.users)):
            self._write_rows(node)
        elif self._accumulates(node):
            operands = self._operand(node.args)
            self._steps.append(Invoke(_variable(node), Op("aten.addmm_.default"), operands, {}))
        elif not joins_products(node):
            args, kwargs = self._operand((node.args, node.kwargs))
            for name, base in _private.view_offsets(node).items():
                kwargs[name] = self._moved_with(base, kwargs[name])
            self._steps.append(Invoke(_variable(node), self._operand(node.target), args, kwargs))

    def _write_rows(self, product: fx.Node) -> None:
        (whole,) = product.users
        pieces, tensor = whole.args[0], fake(product)
        if product is min(pieces):
            self._assign(whole, self._destination(whole))
        start = sum(fake(x).numel() for x in pieces[: pieces.index(product)])
        out = self._view_of(whole, tensor.shape, tensor.stride(), start)
        operands = self._operand(product.args)
        self._steps.append(Invoke(_variable(product), Op("aten.mm.out"), operands, {"out": out}))

    def _accumulates(self, node: fx.Node) -> bool:
        """Whether it adds a product to another that nothing else reads."""
        if node.target is not aten.addmm.default or node.kwargs:
            return False
        total, *factors = node.args
        is_product = total in self._placement.reasons and str(total.target) in BINDINGS
        is_alike = fake(total).dim() == 2 and all(map(same, fake(total).shape, fake(node).shape))
        is_spent = len(total.users) == 1 and total not in factors
        return is_product and is_alike and is_spent

    def _moved_with(self, base: fx.Node, offset: Operand) -> Formula:
        """Dynamo has no guard on where in its storage a tensor starts."""
        self._check_strides(self._placement.base(base))
        within = Formula("-", (offset, self._operand(fake(base).storage_offset())))
        return Formula("+", (Formula("storage_offset", (self._operand(base),)), within))

    def _result(self, output: fx.Node) -> Operand:
        """Tensors that share memory share a version, so that autograd sees a write to any."""
        inputs = output.graph.find_nodes(op="placeholder")
        owners = {storage_of(node): node for node in reversed(inputs)}
        for node in output.all_input_nodes:
            owner = owners.setdefault(storage_of(node), node)
            is_own = owner is node or node.op == "placeholder" or is_update(node)
            if not is_own and storage_of(node) is not None:
                self._assign(node, Formula("with_version", (self._operand(node), _variable(owner))))
            elif node in self._placement.views:
                self._assign(node, self._view(node))
            self._returned.add(node)
        return self._operand(output.args[0])

    def _launch(self, region: Region) -> None:
        export = Export(self._placement, region)
        self.requests.setdefault(export.request, []).append(region)
        # With no input to follow, a kernel would not know where to allocate.
        has_buffers = any(map(is_update, region.outputs)) or not export.inputs
        launch = Launch(
            results=tuple(map(_variable, region.outputs)),
            kernel=list(self.requests).index(export.request),
            inputs=tuple(map(_variable, export.inputs)),
            scalars=tuple(map(self._scalar, export.scalars)),
            out=tuple(map(self._destination, region.outputs)) if has_buffers else (),
        )
        self._steps.append(launch)
        for node in region.outputs:
            self._dress(node)

    def _scalar(self, source: Scalar) -> Operand:
        if isinstance(source, Wrapped):
            return Formula("as_i64", (self._operand(source.number),))
        is_tensor = isinstance(source, fx.Node) and not self._placement.is_number(source)
        return Formula("item", (self._operand(source),)) if is_tensor else self._operand(source)

    def _destination(self, node: fx.Node) -> Operand:
        tensor = fake(node)
        order = memory_order(tensor) or range(tensor.dim())
        shape = tuple(tensor.shape[axis] for axis in order)
        if not is_update(node):
            return Formula("empty", self._operand((shape, tensor.dtype, tensor.device)))
        target = node.all_input_nodes[0]
        if list(order) == sorted(order):
            return _variable(target)
        return self._view_of(target, shape, row_major_strides(shape))

    def _dress(self, node: fx.Node) -> None:
        """Gives a kernel's row-major output the dtype and strides that PyTorch expects."""
        tensor = fake(node)
        if is_update(node):
            if node.users:
                self._assign(node, _variable(node.all_input_nodes[0]))
            return
        if tensor.dtype == torch.bool:
            self._assign(node, Formula("as_bool", (_variable(node),)))
        is_row_major = all(map(same, tensor.stride(), row_major_strides(tensor.shape)))
        if not is_row_major and memory_order(tensor) is not None:
            self._assign(node, self._view_of(node, tensor.shape, tensor.stride()))

    def _view(self, node: fx.Node) -> Formula:
        base = self._placement.base(node)
        self._check_strides(base)
        offset = fake(node).storage_offset() - fake(base).storage_offset()
        return self._view_of(base, fake(node).shape, fake(node).stride(), offset)

    def _check_strides(self, base: fx.Node) -> None:
        is_trusted = self._placement.is_computed(base) or str(base.target) in BINDINGS
        if not is_trusted and base not in self._checked:
            self._checked.add(base)
            self._steps.append(Restride(_variable(base), self._operand(fake(base).stride())))

    def _view_of(
        self, base: fx.Node, shape: Sequence[Any], strides: Sequence[Any], offset: Any = 0
    ) -> Formula:
        geometry = self._operand((tuple(shape), tuple(strides), offset))
        return Formula("view", (_variable(base), *geometry))

    def _operand(self, value: Any) -> Operand:
        if isinstance(value, fx.Node):
            if self._placement.is_number(value) and value not in self._placement.prologue:
                return self._operand(fake(value))
            is_implicit = value in self._placement.views and value not in self._returned
            return self._view(value) if is_implicit else _variable(value)
        if isinstance(value, (*SYMBOLIC, sympy.Basic)):
            return parse_formula(_private.python_code(expression(value)))
        if isinstance(value, list | tuple):
            items = map(self._operand, value)
            return list(items) if isinstance(value, list) else tuple(items)
        if isinstance(value, dict):
            return {key: self._operand(x) for key, x in value.items()}
        if _private.is_op(value) or _private.is_higher_order(value):
            return Op(_private.name_of(value))
        return value if type(value) in CONSTANTS else Local(value)

    def _assign(self, node: fx.Node, value: Operand) -> None:
        self._steps.append(Assign(_variable(node), value))


def _variable(node: fx.Node) -> Variable:
    return Variable(node.name)


def _formula_op(node: fx.Node) -> str | None:
    if node.kwargs:
        return None
    if node.target is operator.getitem:
        return "getitem"
    if node.target is aten._local_scalar_dense.default:
        return "item"
    if node.target is aten.bernoulli.p:
        is_mask = fake(node).is_cpu and fake(node).dtype == torch.bool
        return "draw_mask" if is_mask and draws_as_aten() else None
    home = _HOMES.get(getattr(node.target, "__module__", ""))
    name = f"{home}{getattr(node.target, '__name__', '')}"
    return name if name in FUNCTIONS else None
