"""Takes a linear layer and its cross-entropy a few rows at a time, so no pass holds all the logits.

The loss is one number, so its gradients are known, up to a factor, while a chunk's logits are at
hand. The forward pass works them out, and the backward pass only scales them.
"""

import inspect
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.nn import functional

from kiln.torch import _private
from kiln.torch._products import ALIGNMENT_BYTES, chunk_count
from kiln.torch._sizes import example, same
from kiln.torch._written import Written

# A method of the logits, with its constants.
type Step = Sequence[Any]

_RESHAPES = ("view", "reshape", "flatten", "contiguous", torch.reshape, torch.flatten)
_CASTS = ("float", "to", "type")
_ARITHMETIC = {
    **dict.fromkeys((operator.mul, torch.mul, "mul"), "mul"),
    **dict.fromkeys((operator.truediv, torch.div, "div"), "div"),
    **dict.fromkeys((torch.tanh, "tanh"), "tanh"),
}
_MATMULS = (operator.matmul, torch.matmul, torch.mm, "matmul", "mm")
# In f16 a gradient would underflow before the loss's scale reached it.
_DTYPES = (torch.bfloat16, torch.float32)
_SIGNATURE = inspect.signature(functional.cross_entropy)
_OPTIONS = ("ignore_index", "label_smoothing")


class _Head(NamedTuple):
    """How the logits come about."""

    product: fx.Node
    nodes: list[fx.Node]  # From the logits back to the product.
    picks: list[Any]  # Indices that leave rows out, as a shift by one token does.
    steps: list[Step]


def chunk_linear_losses(module: fx.GraphModule) -> None:
    graph = module.graph
    if _private.has_forward_gradients(graph):
        return
    for loss in graph.find_nodes(op="call_function", target=functional.cross_entropy):
        given = _SIGNATURE.bind(*loss.args, **loss.kwargs)
        given.apply_defaults()
        head = _head_of(given.arguments["input"])
        if head is None or not _is_plain(given.arguments) or not _may_move(head, loss):
            continue
        x, weight, bias = _operands(head.product)
        logits = _private.example_value(head.product)
        weight_bytes = math.prod(map(example, _shape(weight))) * logits.itemsize
        if (count := chunk_count(logits, weight_bytes)) == 1 or has_free_unbacked_symbols(logits):
            continue
        with graph.inserting_before(loss):
            if head.product.target is not functional.linear:
                weight = graph.call_method("t", (weight,))
            for index in head.picks:
                x = graph.call_function(operator.getitem, (x, index))
        loss.target, loss.args = _linear_loss, (x, weight, bias, given.arguments["target"])
        loss.kwargs = {
            "dtype": logits.dtype,
            "count": count,
            "steps": head.steps,
            "is_mean": given.arguments["reduction"] == "mean",
            **{name: given.arguments[name] for name in _OPTIONS},
        }
        for node in head.nodes:
            if not node.users:
                graph.erase_node(node)
        module.recompile()


def _shape(node: fx.Node) -> Any:
    return _private.example_value(node).shape


def _operands(product: fx.Node) -> list[Any]:
    return [*product.args, None][:3]


def _is_plain(given: dict[str, Any]) -> bool:
    is_usual = all(given[x] is None for x in ("weight", "size_average", "reduce"))
    target = _private.example_value(given["target"])
    return (
        is_usual
        and given["reduction"] in ("mean", "sum")
        and all(isinstance(given[x], int | float) for x in _OPTIONS)
        and _private.is_plain_fake(target)
        and (target.dim(), target.dtype, len(_shape(given["input"]))) == (1, torch.int64, 2)
    )


def _head_of(node: fx.Node) -> _Head | None:
    nodes, picks, steps = list[fx.Node](), list[Any](), list[Step]()
    classes = _shape(node)[-1]
    while True:
        value = _private.example_value(node)
        # Others may ask for a size, but anything that reads the logits needs them all.
        readers = [x for x in node.users if not isinstance(_private.example_value(x), torch.SymInt)]
        is_rows = _private.is_plain_fake(value) and value.dim() > 1
        if not (is_rows and same(value.shape[-1], classes) and len(readers) == 1 and node.args):
            return None
        nodes.append(node)
        if node.target is functional.linear or node.target in _MATMULS:
            return _Head(node, nodes, picks[::-1], steps[::-1]) if _is_layer(node) else None
        source, *rest = sorted(node.args, key=lambda x: not isinstance(x, fx.Node))
        if node.target in _RESHAPES and _keeps_dtype(node, source):
            if picks and node.target != "contiguous":
                return None
        elif node.target is operator.getitem and _keeps_classes(rest[0], value.dim()):
            picks.append(rest[0])
        elif node.target in _CASTS and value.device == _private.example_value(source).device:
            steps.append(("to", value.dtype))
        elif _is_arithmetic(node, source, rest):
            steps.append((_ARITHMETIC[node.target], *rest))
        else:
            return None
        node = source


def _keeps_dtype(node: fx.Node, source: fx.Node) -> bool:
    return bool(_private.example_value(node).dtype == _private.example_value(source).dtype)


def _keeps_classes(index: Any, rank: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    is_slicing = all(x is ... or isinstance(x, slice) for x in parts)
    reaches_classes = len(parts) >= rank or ... in parts
    return is_slicing and (not reaches_classes or parts[-1] in (..., slice(None)))


def _is_arithmetic(node: fx.Node, source: fx.Node, rest: list[Any]) -> bool:
    name = _ARITHMETIC.get(node.target)
    is_in_order = name == "mul" or source is node.args[0]
    has_constants = all(isinstance(x, int | float) for x in rest) and not node.kwargs
    return bool(name) and is_in_order and has_constants


def _is_layer(product: fx.Node) -> bool:
    if product.kwargs or _private.example_value(product).dtype not in _DTYPES:
        return False
    x, weight, bias = (x and _private.example_value(x) for x in _operands(product))
    if not all(_private.is_plain_fake(each) for each in (x, weight, bias) if each is not None):
        return False
    is_fixed = all(isinstance(size, int) for size in weight.shape)
    return weight.dim() == 2 and is_fixed and (bias is None or bias.shape == weight.shape[:1])


def _may_move(head: _Head, loss: fx.Node) -> bool:
    """Whether the product would give the same at the loss's place."""
    tensors = [*head.nodes, *head.product.all_input_nodes]
    between = (x for x in loss.graph.nodes if head.product < x < loss)
    # A call that gives no tensor and no size may be one that enters or leaves a mode.
    is_plain = all(
        _private.example_value(x) is not None or x.target is operator.setitem for x in between
    )
    written = Written(loss.graph)
    return is_plain and not any(x in written for x in tensors)


def _linear_loss(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    target: torch.Tensor,
    dtype: torch.dtype,
    **settings: Any,
) -> torch.Tensor:
    """`dtype` is the product's, which autocast may have chosen."""
    inputs = x.flatten(0, -2).to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs]
    loss: torch.Tensor = _LinearLoss.apply(*inputs, target, wanted, _Settings(**settings))
    return loss


class _Settings(NamedTuple):
    count: int  # type: ignore[assignment]
    steps: list[Step]
    is_mean: bool
    ignore_index: int
    label_smoothing: float

    def losses(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        for name, *constants in self.steps:
            logits = getattr(logits, name)(*constants)
        options = {name: getattr(self, name) for name in _OPTIONS}
        return functional.cross_entropy(logits, target, reduction="none", **options)


class _LinearLoss(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        target: torch.Tensor,
        wanted: list[bool],
        settings: _Settings,
    ) -> torch.Tensor:
        classes, rows = len(weight), x.shape[0] // settings.count
        if x.is_cuda and (extra := -classes % (ALIGNMENT_BYTES // x.itemsize)):
            weight = functional.pad(weight, (0, 0, 0, extra))
            bias = None if bias is None else functional.pad(bias, (0, extra))
        divisor = (target != settings.ignore_index).sum() if settings.is_mean else 1
        totals, of_x, of_weight, of_bias = [], [], None, []
        for chunk in range(settings.count):
            part = slice(chunk * rows, (chunk + 1) * rows if chunk + 1 < settings.count else None)
            logits = functional.linear(x[part], weight, bias).detach().requires_grad_(any(wanted))
            with torch.enable_grad():
                losses = settings.losses(logits[:, :classes], target[part])
                wide = torch.promote_types(losses.dtype, torch.float32)
                totals.append(losses.sum(dtype=wide) / divisor)
            if not any(wanted):
                continue
            (slopes,) = torch.autograd.grad(totals[-1], logits)
            of_x.append(slopes @ weight)
            of_bias.append(slopes.sum(0, dtype=torch.float32))
            if of_weight is None:
                of_weight = slopes.T @ x[part]
            else:
                of_weight = torch.addmm(of_weight, slopes.T, x[part])
        if of_weight is not None:
            of_bias = [torch.stack(of_bias).sum(0)[:classes]]
            context.save_for_backward(torch.cat(of_x), of_weight[:classes], *of_bias)
        return torch.stack(totals).sum().to(losses.dtype)

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        def scaled(x: torch.Tensor) -> torch.Tensor:
            # An ignored row's gradient stays zero under any scale.
            return torch.where(x == 0, 0, x.float() * scale).to(context.saved_tensors[0].dtype)

        pairs = zip(context.saved_tensors, context.needs_input_grad, strict=False)
        return *(scaled(x) if is_wanted else None for x, is_wanted in pairs), None, None, None
