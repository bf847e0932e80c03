"""The graphs that `products.py` times. Weights are [outputs, inputs], as PyTorch has them."""

from typing import Any

import kiln
from kiln import GraphBuilder, Value

LAYOUTS = ("forward", "input_gradient", "weight_gradient")
FP8_LARGEST = 448


def multiply(layout: str, a: Any, b: Any) -> Any:
    return (a.T if layout == "weight_gradient" else a) @ (b.T if layout == "forward" else b)


def plain(
    layout: str, tokens: int, inputs: int, outputs: int
) -> tuple[GraphBuilder, tuple[list[int], list[int]]]:
    """One of a linear layer's three products, and its operands' shapes."""
    x, w, dy = [tokens, inputs], [outputs, inputs], [tokens, outputs]
    a, b = dict(zip(LAYOUTS, ((x, w), (dy, w), (dy, x)), strict=True))[layout]
    g = GraphBuilder()
    g.output("y", multiply(layout, g.input("a", "bf16", a), g.input("b", "bf16", b)))
    return g, (a, b)


def mlp(tokens: int, width: int, hidden: int) -> Any:
    """Both passes, as kiln derives them."""
    g = GraphBuilder()
    x = g.input("x", "bf16", [tokens, width])
    gate, up = (g.input(name, "bf16", [hidden, width]) for name in ("gate", "up"))
    down = g.input("down", "bf16", [width, hidden])
    g.output("y", ((x @ gate.T).silu() * (x @ up.T)) @ down.T)
    return kiln.vjp(g, ["x", "gate", "up", "down"])[:2]


def fp8_product(tokens: int, inputs: int, outputs: int, block: int | None) -> GraphBuilder:
    """With scales for each row of both operands, or else as DeepSeek-V3 has them."""
    g = GraphBuilder()
    x, w = g.input("x", "f8e4m3fn", [tokens, inputs]), g.input("w", "f8e4m3fn", [outputs, inputs])
    runs = inputs // (block or inputs)
    x_scales = g.input("x_scales", "f32", [runs, tokens]).T
    w_scales = g.input("w_scales", "f32", [runs, outputs // (block or 1)])
    g.output("y", x.scaled_mat_mul(w.T, x_scales, w_scales).cast("bf16"))
    return g


def fp8_layer(tokens: int, inputs: int, outputs: int) -> tuple[GraphBuilder, GraphBuilder]:
    """Both passes. Each product quantizes its operands, with a scale for each line of the sum."""

    def quantized(x: Value, axis: int) -> tuple[Value, Value]:
        scales = x.cast("f32").abs().max(axis, keepdims=True) * (1 / FP8_LARGEST)
        return (x.cast("f32") * scales.recip()).cast("f8e4m3fn"), scales

    def times(a: Value, b: Value) -> Value:
        (a, a_scales), (b, b_scales) = quantized(a, 1), quantized(b, 0)
        return a.scaled_mat_mul(b, a_scales, b_scales).cast("bf16")

    def leaves(g: GraphBuilder) -> tuple[Value, Value]:
        return g.input("x", "bf16", [tokens, inputs]), g.input("w", "bf16", [outputs, inputs])

    forward, backward = GraphBuilder(), GraphBuilder()
    x, w = leaves(forward)
    forward.output("y", times(x, w.T))
    (x, w), dy = leaves(backward), backward.input("dy", "bf16", [tokens, outputs])
    backward.output("dx", times(dy, w))
    backward.output("dw", times(dy.T, x))
    return forward, backward


def experts(
    tokens: int, width: int, hidden: int, count: int, taken: int
) -> tuple[GraphBuilder, GraphBuilder]:
    """Both passes. The backward one is written out, since it knows `order` to be a permutation."""
    rows = tokens * taken

    def leaves(g: GraphBuilder) -> list[Value]:
        shapes = (
            [tokens, width],
            [count, 2 * hidden, width],
            [count, width, hidden],
            [tokens, taken],
        )
        names = "x", "gate_up", "down", "shares"
        return [g.input(name, "bf16", shape) for name, shape in zip(names, shapes, strict=True)]

    def by_token(x: Value, places: Value) -> Value:
        return x.index_select(places, 0).reshape([tokens, taken, width]).sum(1)

    forward = g = GraphBuilder()
    x, gate_up, down, shares = leaves(g)
    choices = (
        g.input("choices", "i64", [tokens, taken]).flatten().cast("u8" if count < 256 else "i16")
    )
    order = choices.argsort()
    ends = (
        (choices.cast("i32").unsqueeze(0) <= g.iota(count, "i32").unsqueeze(1)).cast("i32").sum(1)
    )
    numbers = g.iota(rows, "i32")
    places = numbers.scatter(order, numbers, 0)
    both = x.index_select(order // taken, 0).grouped_mat_mul(gate_up.transpose(), ends)
    share = shares.flatten().index_select(order, 0).unsqueeze(1)
    h = both[:, :hidden].silu() * both[:, hidden:] * share
    g.output("y", by_token(h.grouped_mat_mul(down.transpose(), ends), places))
    saved = {"both": both, "order": order, "places": places, "ends": ends}
    for name, value in saved.items():
        g.output(name, value)

    backward = g = GraphBuilder()
    x, gate_up, down, shares = leaves(g)
    dy = g.input("dy", "bf16", [tokens, width])
    both, order, places, ends = (g.input(name, x.dtype, x.shape) for name, x in saved.items())
    x, dy = (each.index_select(order // taken, 0) for each in (x, dy))
    share = shares.flatten().index_select(order, 0).unsqueeze(1)
    gate, up = both[:, :hidden], both[:, hidden:]
    dh, sigmoid = dy.grouped_mat_mul(down, ends), gate.sigmoid()
    silu = gate * sigmoid
    d_both = kiln.concat([dh * share * up * (sigmoid + silu * (1 - sigmoid)), dh * share * silu], 1)
    g.output("dx", by_token(d_both.grouped_mat_mul(gate_up, ends), places))
    g.output("d_gate_up", d_both.T.grouped_mat_mul(x, ends))
    g.output("d_down", dy.T.grouped_mat_mul(silu * up * share, ends))
    g.output("d_shares", (dh * silu * up).sum(1).index_select(places, 0).reshape([tokens, taken]))
    return forward, backward
