"""`mode="reduce-overhead"` replays CUDA graphs, and gives the results that the default does."""

import copy

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from torch_checks import compiled  # noqa: E402

F = torch.nn.functional


@pytest.fixture
def cuda(device):
    if device != "cuda":
        pytest.skip("CUDA graphs need a GPU")
    return device


def replayed(function):
    return compiled(function, mode="reduce-overhead")


def graph_launches(function):
    with torch.profiler.profile() as profile:
        function()
        torch.cuda.synchronize()
    return sum(event.name.startswith("cudaGraphLaunch") for event in profile.events())


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(16, 32), torch.nn.Linear(32, 4)
        self.norm = torch.nn.BatchNorm1d(32)

    def forward(self, x):
        hidden = F.dropout(self.norm(self.first(x)).relu(), 0.25)
        return self.last(hidden).square().mean(), hidden


def test_training_follows_eager_mode(cuda):
    def train(prepare, model):
        forward, optimizer = prepare(model), torch.optim.SGD(model.parameters(), lr=0.1)

        def step(number):
            loss, hidden = forward(torch.randn(8, 16, device=cuda))
            (loss + hidden.sum() / 99 if number % 4 == 3 else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        torch.manual_seed(1)
        losses = [step(number) for number in range(16)]
        return graph_launches(lambda: step(0)), losses, model.state_dict()

    model = Net().to(cuda)
    expected, actual = train(lambda x: x, copy.deepcopy(model)), train(replayed, model)
    torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-4, atol=1e-4)
    assert (actual[0], kiln.torch.report()[0].cuda_graphs) == (2, "replayed")


@pytest.mark.parametrize("is_static", [True, False])
def test_a_written_input(cuda, is_static):
    def append(cache, position, x):
        cache.index_copy_(0, position, x * 2)
        return cache.sum(0)

    cache, expected = torch.zeros(2, 1024, 64, device=cuda).unbind()
    if is_static:
        torch._dynamo.mark_static_address(cache)
    function = replayed(append)
    for step in range(5):
        inputs = torch.tensor([step], device=cuda), torch.randn(1, 64, device=cuda)
        torch.testing.assert_close(function(cache, *inputs), append(expected, *inputs))
    assert cache.equal(expected)
    assert graph_launches(lambda: function(cache, *inputs)) == is_static


def test_each_size_has_its_graph(cuda):
    function = compiled(lambda x: x.softmax(0) * x.shape[0], mode="max-autotune", dynamic=True)
    for size in [5, 9] * 4:
        x = torch.randn(size, device=cuda)
        torch.testing.assert_close(function(x), x.softmax(0) * size)


def test_an_overwritten_output_is_an_error(cuda):
    function, x = replayed(lambda x: x + 1), torch.ones(4, device=cuda)
    first = function(x)
    function(x)
    with pytest.raises(RuntimeError, match="overwritten by a subsequent run"):
        first + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, scale: x * scale,
        lambda x, _: x[x > 0].sum(),
        lambda x, _: x + torch.rand(()),
        lambda x, _: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    ],
)
def test_what_a_graph_cannot_hold_still_runs(device, function):
    ours = replayed(function)
    for step in range(4):
        inputs = torch.randn(8, device=device), torch.tensor(float(step))
        results = [(torch.manual_seed(step), f(*inputs))[1] for f in (ours, function)]
        torch.testing.assert_close(*results)
    assert any(x.cuda_graphs.startswith("not used, since") for x in kiln.torch.report())


def test_other_settings_are_named_in_a_warning(device):
    function = compiled(torch.sin, options={"triton.cudagraphs": False, "epilogue_fusion": True})
    with pytest.warns(UserWarning, match="settings: epilogue_fusion$"):
        function(torch.ones(3, device=device))
