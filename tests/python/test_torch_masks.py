"""A mask that is always causal becomes `is_causal`, and no other does."""

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from kiln.torch._masks import fold_attention_masks  # noqa: E402
from torch_checks import compiled  # noqa: E402

attention = torch.nn.functional.scaled_dot_product_attention
T = 8


def causal(q):
    position = torch.arange(T, device=q.device)
    return position <= position[:, None]


def additive(q):
    return torch.where(causal(q), 0, -torch.inf).expand(2, 1, T, T)


def last_batch_differs(q):
    return torch.stack([causal(q), causal(q) | causal(q).t()])[:, None]


def written_through_a_view(q):
    mask = causal(q)
    mask[0].fill_(True)
    return mask


def written_through_data(q):
    mask = causal(q)
    mask.data.fill_(True)
    return mask


def written_by_indexing(q):
    mask = causal(q)
    mask[:, :4] = True
    return mask


def drawn(q):
    return causal(q) | (torch.rand(T, T, device=q.device) < 1e-9)


def from_an_input(q):
    return causal(q) | (q[0, 0] > 100)


@pytest.mark.parametrize(
    "make",
    [
        *(causal, additive, last_batch_differs),
        *(written_through_a_view, written_through_data, written_by_indexing),
        *(drawn, from_an_input),
    ],
)
def test_which_masks_are_folded(device, make):
    folded = []

    def backend(module, inputs):
        fold_attention_masks(module, inputs)
        (call,) = module.graph.find_nodes(op="call_function", target=attention)
        folded.append(call.kwargs.get("is_causal", False))
        return module

    def function(q):
        return attention(q, q, q, make(q))

    q = torch.randn(2, 3, T, T, device=device)
    torch.testing.assert_close(torch.compile(function, backend=backend)(q), function(q))
    assert folded == [make in (causal, additive)]


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_that_hides_nothing_is_dropped(device, dtype):
    def function(q):
        return attention(q, q, q, torch.full((T, T), dtype == torch.bool, device=device).to(dtype))

    q = torch.randn(2, 3, T, T, device=device)
    torch.testing.assert_close(compiled(function)(q), function(q))
    assert "full" not in kiln.torch.report()[0].kiln_ops


def test_the_backend_folds_a_mask(device):
    def function(q):
        return attention(q, q, q, attn_mask=causal(q), scale=0.3)

    q = torch.randn(2, 3, T, T, device=device)
    torch.testing.assert_close(compiled(function)(q), function(q))
    assert "attn_mask" not in kiln.torch.report()[0].source


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_draws_the_same_with_a_mask_that_is_folded(device, dtype):
    def function(q):
        position = torch.arange(256, device=device)
        return attention(q, q, q, position <= position[:, None], dropout_p=0.5)

    q = torch.randn(2, 3, 256, 64, device=device, dtype=dtype, requires_grad=True)
    results = [(torch.manual_seed(1), f(q))[1] for f in (compiled(function), function)]
    torch.testing.assert_close(*results, rtol=0.05, atol=0.05)


def masked_traces():
    """For each graph that attends, whether it takes a mask, and not `is_causal`."""
    sources = (graph.source for graph in kiln.torch.report() if "backward" not in graph.name)
    return ["0.0, True" not in source for source in sources if "attention" in source]


def attend(q, mask):
    return attention(q, q, q, attn_mask=mask[..., :T])


WRITES = {
    "in_place": lambda mask: mask[0].fill_(True),
    "through_data": lambda mask: mask.data.fill_(True),
    "through_dlpack": lambda mask: torch.from_dlpack(mask).fill_(True),
    "by_a_graph": lambda mask: compiled(lambda x: x.fill_(True))(mask),
    "transposed": torch.Tensor.t_,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_an_earlier_graphs_mask_is_folded_until_it_is_written(device, write):
    class Attend(torch.nn.Module):
        def forward(self, q):
            return attend(q, self.mask)

    q, module = torch.randn(2, 3, T, T, device=device), Attend()
    module.mask, ours = compiled(causal)(q), compiled(module)
    for _ in range(2):
        torch.testing.assert_close(ours(q), module(q))
    assert masked_traces() == [False]
    write(module.mask)
    torch.testing.assert_close(ours(q), module(q))


def test_a_folded_trace_takes_only_the_same_mask(device):
    q, ours = torch.randn(2, 3, T, T, device=device), compiled(attend)
    same, other = (additive(q)[:1].clone().expand(2, 1, T, T) for _ in range(2))
    other[0, 0, 0] = 0
    for mask, masked in [(compiled(additive)(q), []), (same, []), (other, [True])]:
        torch.testing.assert_close(ours(q, mask), attend(q, mask))
        assert masked_traces() == [False, *masked]


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("first_query", [0, 3])
def test_a_mask_of_padding_keeps_its_meaning(device, dropout, first_query):
    def function(q, lengths):
        position = torch.arange(64, device=device)
        mask = ((position[:, None] >= first_query) | (position < 2)) & (position < lengths)
        return attention(q, q, q, mask.expand(2, 1, 64, 64), dropout_p=dropout).view(-1)

    q = torch.randn(2, 3, 64, 64, device=device, dtype=torch.bfloat16)
    lengths = torch.tensor([40, 64], device=device).view(2, 1, 1, 1)
    results = [(torch.manual_seed(1), f(q, lengths))[1] for f in (compiled(function), function)]
    torch.testing.assert_close(*results, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_mask_that_is_broadcast_along_the_keys(device, is_constant):
    def function(q):
        seen = torch.arange(64, device=device) >= 0 if is_constant else q[0, 0, :, 0] < 100
        y = attention(q, q, q, seen[:, None].expand(2, 1, 64, 64))
        return y, y.transpose(1, 2).contiguous()

    q = torch.randn(2, 64, 3, 64, device=device, dtype=torch.bfloat16).transpose(1, 2)
    actual, expected = compiled(function)(q), function(q)
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)
    assert actual[0].stride() == expected[0].stride()
    assert any("attention" in op for op, _ in kiln.torch.report()[0].aten_ops)


def test_masks_under_vmap_and_grad(device):
    def loss(q):
        return attention(q, q, q, causal(q)).sum()

    def function(q):
        return torch.vmap(torch.func.grad(loss))(q), causal(q)

    q = torch.randn(2, 3, T, T, device=device)
    torch.testing.assert_close(compiled(function)(q), function(q))


@pytest.mark.parametrize("kind", ["foreach", "library", "batch_norm"])
def test_a_write_that_leaves_the_version_alone(device, kind):
    def function(q):
        mask = torch.zeros(T, T, device=device)
        if kind == "foreach":
            torch._foreach_add_([mask], [q[0, 0]])
        elif kind == "library":
            torch.ops.kiln_masks.add(mask, q[0, 0])
        else:
            torch.nn.functional.batch_norm(q[0, 0], mask[0], mask[1], training=True)
        return attention(q, q, q, mask)

    def add(mask, x):
        mask.add_(x)

    with torch.library._scoped_library("kiln_masks", "DEF") as library:
        library.define("add(Tensor(a!) mask, Tensor x) -> ()")
        library.impl("add", add, device.upper())
        library.impl("add", lambda *_: None, "Meta")
        q = torch.randn(2, 3, T, T, device=device)
        torch.testing.assert_close(compiled(function)(q), function(q))


@pytest.mark.parametrize(
    ("queries", "repeat"),
    [
        ((1, 4, 3, T), lambda k: k[:1, :, None].expand(2, 2, 1, 5, T).reshape(1, 4, 5, T)),
        ((2, 1, 3, T), lambda k: k[:, :1].repeat_interleave(4, 1)),
        ((3, T), lambda k: k.repeat_interleave(4, 1)),
        ((1, 1, 3, T), lambda k: k[0, 0, 0, :1].expand(5 * T).reshape(1, 1, 5, T)),
    ],
)
def test_repeats_that_are_no_groups_of_heads(device, queries, repeat):
    def function(q, k):
        return attention(q, repeat(k), repeat(k))

    inputs = torch.randn(queries, device=device), torch.randn(2, 2, 5, T, device=device)
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))
