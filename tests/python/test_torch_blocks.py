"""`kiln.torch.compile` traces each kind of block once, and changes nothing else about a model."""

import copy
import functools
import gc
import inspect
import io
import linecache
import threading
import weakref

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from block_models import Block, Light, Model, Stack, be_a_rank, check_pair, outcome  # noqa: E402
from kiln.torch._blocks import find_stacks  # noqa: E402
from kiln.torch._collector import collecting_once  # noqa: E402
from kiln.torch._functions import under_decorators  # noqa: E402
from kiln.torch._reach import chained_children  # noqa: E402
from kiln.torch._splitting import split  # noqa: E402
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers  # noqa: E402
from torch_checks import traces  # noqa: E402


def pair(model, device, **options):
    """A compiled model and an eager one."""
    return kiln.torch.compile(copy.deepcopy(model.to(device)), **options), model


def check(model, device, *more):
    """Gives the number of traces."""
    check_pair(*pair(model, device), torch.randn(4, 8, device=device), *more)
    return traces()


def is_static():
    """Only a frame's second trace can have dynamic sizes."""
    return all("/0 " in graph.name for graph in kiln.torch.report())


def test_a_model_is_three_traces_for_each_mode(device):
    model = Model(depth=12).to(device)
    theirs, ids = copy.deepcopy(model), torch.arange(4, device=device)
    assert kiln.torch.compile(model) is model and type(model) is Model
    assert list(model.state_dict()) == list(theirs.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(theirs.forward)
    check_pair(model, theirs, ids)
    assert traces() == 3
    assert {"embedding", "mul", "tanh"} <= {op for x in kiln.torch.report() for op in x.kiln_ops}

    kiln.torch.compile(model)
    for _ in range(2):
        with torch.no_grad():
            check_pair(model.eval(), theirs.eval(), ids)
        check_pair(model.train(), theirs.train(), ids)
    assert traces() == 6


def test_a_model_without_repeats_is_compiled_whole(device):
    models = pair(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), device)
    with torch.no_grad():
        check_pair(*models, x := torch.randn(4, 8, device=device))
        assert traces() == 1
        check_pair(*(model[0] for model in models), x)
        assert traces() == 2


class Counted(Light):
    def forward(self, x, cache):
        state = cache.states[self.index]
        state.total = state.total + x
        if cache.seen:
            cache.seen[self.index] = True
        return state.total * self.weight / (self.index + 1)


class State:
    def __init__(self, total=None, states=None, seen=None):
        self.total, self.states, self.seen = total, states, seen


def cache_of(x, count):
    states = [State(total=x + i) for i in range(count)]
    return State(states=states, seen=dict.fromkeys(range(count), False))


@pytest.mark.parametrize("has_flags", [False, True])
def test_blocks_that_use_their_position_share_a_trace(device, has_flags):
    x, results = torch.randn(4, 8, device=device), []
    for model in pair(Stack(map(Counted, range(10))), device):
        cache = cache_of(x, 10)
        cache.seen = cache.seen if has_flags else {}
        with torch.no_grad():
            results.append((model(x, cache), [state.total for state in cache.states], cache.seen))
        assert type(cache.states) is list and type(cache.seen) is dict
    torch.testing.assert_close(*results)
    # Older releases guard on every value of a dict that is written.
    assert traces() == 1 or (has_flags and torch.__version__ < "2.16")


class Neighbourly(Light):
    def forward(self, x, cache):
        cache.states[self.index] = State(total=cache.states[self.index - 1].total + x)
        return x + [state.total for state in cache.states][self.index]


def test_blocks_that_cannot_share_are_right_and_have_no_limit(device):
    cache = State(states=[State(total=torch.randn(8, device=device)) for _ in range(3)])
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=2):
        assert check(Stack(map(Neighbourly, range(3))), device, cache) == 3
        assert torch._dynamo.config.recompile_limit == 2


class Sharing(Light):
    def forward(self, x, cache):
        cache.states[self.index], cache.seen[self.index] = State(total=x * self.weight), x + 1
        self.own[self.index] = x + 2
        if not (isinstance(cache.states, list) and isinstance(cache.seen, dict)):
            return x
        by_others = cache.total.states[self.index].total + cache.total.seen[self.index]
        return by_others + [*cache.states, x][self.index].total + {**cache.seen}[self.index]


def test_a_list_that_is_indexed_by_position_is_still_itself(device):
    x, results = torch.randn(4, 8, device=device), []
    for model in pair(Stack(map(Sharing, range(2))), device, fullgraph=True):
        states, seen, own = [State(), State()], {0: x, 1: x}, {0: x, 1: x}
        for block in model.blocks:
            block.own = own
        with torch.no_grad():
            y = model(x, State(total=State(states=states, seen=own), states=states, seen=seen))
        results.append((y, [state.total for state in states], seen, own))
    torch.testing.assert_close(*results)


ALIASES = {}


def by_an_alias_of_the_list(x, cache, index):
    ALIASES["list"][index] = State(total=x)
    return cache.states[index].total


def by_an_alias_of_the_flags(x, cache, index):
    cache.seen[index] = True
    return x * ALIASES["flags"][index]


def by_an_alias_of_an_entry(x, cache, index):
    cache.states[index].total = x
    return ALIASES["entry"].total


def by_an_alias_that_a_block_makes(x, cache, index):
    ALIASES.setdefault("kept", cache.states)
    cache.states[index] = State(total=x)
    return [*ALIASES["kept"]][index].total


def by_unpacking_the_flags(x, cache, index):
    cache.seen[index] = True
    return x * sum({**cache.seen}.values())


def by_unpacking_the_list(x, cache, index):
    cache.states[index].total = x
    *_, last = cache.states
    return last.total


def from_the_end(x, cache, index):
    cache.states[index].total = x
    return cache.states[-1].total


def through_a_dict_of_dicts(x, cache, index):
    cache.total[index]["total"] = x
    return [*cache.total.values()][-1]["total"]


class Reading(Light):
    def forward(self, x, cache, way):
        return x + way(x * self.weight, cache, self.index)


@pytest.mark.parametrize(
    ("way", "alias"),
    [
        (by_an_alias_of_the_list, lambda cache: {"list": cache.states}),
        (by_an_alias_of_the_flags, lambda cache: {"flags": cache.seen}),
        (by_an_alias_of_an_entry, lambda cache: {"entry": cache.states[-1]}),
        (by_an_alias_that_a_block_makes, lambda _: {}),
        (by_unpacking_the_flags, lambda _: {}),
        (by_unpacking_the_list, lambda _: {}),
        (from_the_end, lambda _: {}),
        (through_a_dict_of_dicts, lambda _: {}),
    ],
    ids=lambda x: x.__name__.strip("<>"),
)
def test_a_write_to_a_cache_is_seen_by_another_way(way, alias):
    x, results = torch.randn(4, 8), []
    for model in pair(Stack(map(Reading, range(2))), "cpu", fullgraph=True):
        ALIASES.clear()
        ALIASES.update(alias(cache := cache_of(x, 2)))
        cache.total = {i: {"total": x + i} for i in range(2)}
        with torch.no_grad():
            results.append((model(x, cache, way), [x.total for x in cache.states], cache.seen))
    torch.testing.assert_close(*results)


class Writing(Light):
    def forward(self, x):
        return x.add_(self.weight)


def test_a_first_input_without_a_gradient_is_still_written(device):
    results = []
    for model in pair(Stack(map(Writing, range(3))), device):
        x = torch.ones(4, 8, device=device)
        model(x).sum().backward()
        results.append((x, [weight.grad for weight in model.parameters()]))
        assert x.requires_grad
    torch.testing.assert_close(*results)
    assert traces() == 1


class Averaging(Light):
    def __init__(self):
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(8))

    def forward(self, x):
        return (x - self.mean.lerp_(x.mean(0), 0.5)) * self.weight


class Towers(Stack):
    def forward(self, x):
        return [block(x) for block in self.blocks][1]


def test_blocks_side_by_side_keep_an_input_without_a_gradient(device):
    ours, theirs = pair(Towers([Averaging(), Averaging()]), device)
    check_pair(ours, theirs, torch.randn(4, 8, device=device))
    assert not any(mean.requires_grad for mean in ours.buffers())


def test_frozen_blocks_need_no_backward_pass(device):
    model = Stack(map(Light, range(4)))
    model.blocks[:2].requires_grad_(False)
    assert check(model, device) == 2
    assert kiln.torch.report()[0].name.endswith("inference")


@pytest.mark.parametrize("change", [lambda x: x[:, ::2], lambda x: x[:, :8].half()])
def test_a_first_input_of_another_layout_or_dtype_costs_one_trace(device, change):
    x = change(torch.randn(4, 16, device=device))
    with torch.no_grad():
        check_pair(*pair(Stack(map(Light, range(5))), device), x)
    assert traces() == 2 and is_static()


def test_hooks_run_on_their_own_modules(device):
    models, x = pair(Stack(map(Block, range(4))), device), torch.randn(4, 8, device=device)
    with torch.no_grad():
        check_pair(*models, x)
        for model in models:
            model.blocks[0].register_forward_hook(lambda module, inputs, y: y + 1)
            for block in model.blocks[2:]:
                block.linear.register_forward_hook(lambda module, inputs, y: -y)
        check_pair(*models, x)
    assert traces() == 2


def test_hooks_that_come_later_or_differ_only_in_a_default(device):
    x = torch.randn(4, 8, device=device)
    stacks = pair(Stack(nn.Sequential(nn.Linear(8, 8)) for _ in range(2)), device)
    plain = pair(nn.Sequential(nn.Linear(8, 8)), device)
    with torch.no_grad():
        check_pair(*plain, x)
        with nn.modules.module.register_module_forward_hook(lambda module, inputs, y: -y + 1):
            check_pair(*plain, x)
        for model in (*plain, *stacks):
            for k, linear in enumerate(x for x in model.modules() if isinstance(x, nn.Linear)):
                linear.register_forward_hook(lambda module, inputs, y, k=k: y * (k + 2))
        check_pair(*plain, x)
        check_pair(*stacks, x)


def test_calls_in_two_threads_leave_dynamos_settings_as_they_were():
    def wait_for_turn(*_):
        entered.release()
        turns[threading.current_thread()].wait(60)
        raise SystemExit  # It ends the thread, with nothing to compile.

    def call():
        with pytest.raises(SystemExit):
            model(torch.ones(8))

    model, config = kiln.torch.compile(Stack([Light(), Light()])), torch._dynamo.config
    model.blocks[0].register_forward_pre_hook(wait_for_turn)
    turns = {threading.Thread(target=call): threading.Event() for _ in range(2)}
    entered, before = threading.Semaphore(0), (config.recompile_limit, config.optimize_ddp)
    for thread in turns:
        thread.start()
        assert entered.acquire(timeout=60)
    for thread, turn in turns.items():
        turn.set()
        thread.join()
    assert (config.recompile_limit, config.optimize_ddp) == before


@pytest.mark.parametrize("is_frozen", [False, True])
def test_tracing_frees_its_garbage_and_leaves_the_collector_as_it_was(is_frozen):
    if is_frozen:
        gc.freeze()
    try:
        with collecting_once():
            full = gc.get_stats()[2]["collections"]
            cycle = State(states=[[] for _ in range(10_000)])
            cycle.total, cycle = cycle, weakref.ref(cycle)
            assert not gc.isenabled()
        assert cycle() is None and gc.isenabled() and gc.get_stats()[2]["collections"] == full
        assert (gc.get_freeze_count() > 10_000) == is_frozen
    finally:
        gc.unfreeze()


class Alternating(Light):
    def forward(self, x):
        return x * self.weight if self.index % 2 else x + self.weight


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(map(Light, range(3)))

    def forward(self, x):
        return sum(expert(x) for expert in self.experts)


def test_blocks_may_alternate_and_hold_experts(device):
    with torch.no_grad():
        assert check(Stack(Mixture() if i % 3 else Alternating(i) for i in range(12)), device) == 3


def test_stages_have_static_sizes_of_their_own(device):
    def stage(width):
        return nn.Sequential(*(Light(width=width) for _ in range(3)))

    halve = nn.Unflatten(0, (2, -1)), nn.Flatten(1), nn.Unflatten(1, (-1, 8)), nn.Flatten(0, 1)
    model = nn.Sequential(stage(8), nn.ZeroPad2d((0, 0, 1, 1)), *halve, stage(8), nn.Linear(8, 4))
    with torch.no_grad():
        assert check(model.append(stage(4)), device) == 5
    assert is_static()


def test_a_new_size_makes_one_dynamic_trace(device):
    models = pair(Stack(map(Light, range(4))), device)
    for rows in (2, 3, 5):
        check_pair(*models, torch.randn(rows, 8, device=device))
    assert traces() == 2 and not is_static()


def test_blocks_are_found_by_structure():
    def sizes(model):
        return [len(stack) for stack in find_stacks(model)]

    def layers(count, width=8):
        return Stack(Block(width=width) for _ in range(count))

    assert sizes(Stack([layers(3), layers(3), layers(2, width=4)])) == [3, 3, 2]
    assert sizes(Stack(Mixture() for _ in range(5))) == [5]
    assert sizes(Stack([Block(width=4), Block(), nn.ReLU(), Block()])) == [3]
    assert sizes(Stack(nn.ModuleList([Block(), Light()]) for _ in range(2))) == [4]
    assert sizes(Stack([Block()] * 4)) == [4]
    assert sizes(nn.Transformer(8, 2, 3, 2, 8, batch_first=True)) == [3, 2]
    assert sizes(Stack(nn.LazyLinear(8) for _ in range(4))) == []


@pytest.mark.filterwarnings("ignore:Please specify CheckpointImpl")
@pytest.mark.parametrize("kind", wrappers.CheckpointImpl, ids=lambda kind: kind.name)
def test_checkpointing_before_or_after(device, kind):
    def checkpoint(model):
        wrap = functools.partial(wrappers.checkpoint_wrapper, checkpoint_impl=kind)
        wrappers.apply_activation_checkpointing(model, wrap, lambda x: isinstance(x, Block))
        return model

    model = Stack(map(Block, range(3))).to(device)
    x = torch.randn(4, 8, device=device, requires_grad=True)
    for first, second in ((checkpoint, kiln.torch.compile), (kiln.torch.compile, checkpoint)):
        kiln.torch.report(clear=True)
        check_pair(second(first(copy.deepcopy(model))), model, x)
        assert traces() == 1 + (kind == wrappers.CheckpointImpl.REENTRANT)


class Scaled(Light):
    def forward(self, x):
        return (x * self.weight).sin() * self.index


def test_a_checkpoint_replays_the_trace_that_it_ran(device):
    model = Stack(Scaled(0.5 + i) for i in range(3)).to(device)
    ours = Stack(map(wrappers.checkpoint_wrapper, copy.deepcopy(model).blocks))
    check_pair(kiln.torch.compile(ours), model, torch.randn(4, 8, device=device))
    assert traces() == 2


def test_a_checkpoint_does_not_count_what_tracing_saves(device):
    @torch.library.custom_op("kiln_blocks::exp", mutates_args=())
    def exp(x: torch.Tensor) -> torch.Tensor:
        return x.exp()

    exp.register_fake(lambda x: torch.empty_like(x))
    exp.register_autograd(
        lambda ctx, grad: grad * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )

    class Custom(Light):
        def forward(self, x):
            return exp(x.sin() * self.weight.sin())

    assert check(Stack(wrappers.checkpoint_wrapper(Custom()) for _ in range(2)), device) == 1


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_two_ranks_with_ddp_and_fsdp2(tmp_path):
    # Forking saves most of the time, but a build for GPUs forbids it after a backward pass.
    method = "spawn" if torch.backends.cuda.is_built() else "fork"
    torch.multiprocessing.start_processes(
        be_a_rank, (f"file://{tmp_path}/ranks",), nprocs=2, start_method=method
    )


def saved(model):
    torch.save(model, file := io.BytesIO())
    assert b"kiln" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def negated(block, x):
    return -x * block.weight


@pytest.mark.parametrize("make_copy", [copy.deepcopy, saved])
def test_a_copy_runs_its_own_weights(device, make_copy):
    model = Stack(map(Light, range(3)))
    model.blocks[1].forward = functools.partial(negated, model.blocks[1])
    ours, theirs = pair(model, device)
    x = torch.randn(4, 8, device=device)
    with torch.no_grad():
        before = outcome(ours, x)
        copies = make_copy(ours), copy.deepcopy(theirs)
        for weight in (*copies[0].parameters(), *copies[1].parameters()):
            weight += 1
        check_pair(*copies, x)
        torch.testing.assert_close(outcome(ours, x), before)
        assert traces() == 2
        check_pair(kiln.torch.compile(copies[0]), copies[1], x)


class Switched(Light):
    def negated(self, x):
        return -x


def test_a_saved_model_keeps_the_forward_that_it_chose():
    model = Switched()
    model.forward = model.negated
    assert saved(kiln.torch.compile(model))(torch.ones(8)).eq(-1).all()


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "use",
    [tangent, lambda m, x: torch.vmap(m)(x), lambda m, x: torch.fx.symbolic_trace(m)(x)],
    ids=["tangent", "vmap", "fx"],
)
def test_transforms_get_the_plain_model(use):
    x = torch.randn(4, 8)
    torch.testing.assert_close(*(use(m, x) for m in pair(nn.Sequential(Light(), Light()), "cpu")))


def test_a_compiled_model_can_be_exported():
    ours, theirs = pair(Model().eval(), "cpu")
    ids = torch.arange(4)
    torch.testing.assert_close(torch.export.export(ours, (ids,)).module()(ids), theirs(ids))


class Breaking(Light):
    def forward(self, x):
        x = x * self.weight
        torch._dynamo.graph_break()
        return x + 1


def test_a_graph_break_in_a_block(device):
    model = Stack(map(Breaking, range(4)))
    with torch.no_grad():
        assert check(model, device) == 2
        with pytest.raises(Exception, match="graph_break"):
            kiln.torch.compile(model, fullgraph=True)(torch.randn(4, 8, device=device))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not function"):
        kiln.torch.compile(negated)
    with pytest.raises(TypeError, match="dynamic must be"):
        kiln.torch.compile(Model(), dynamic="yes")
    with pytest.raises(TypeError, match="fullgraph must be"):
        kiln.torch.compile(Model(), fullgraph=None)
    with pytest.raises(ValueError, match="the original model"):
        kiln.torch.compile(torch.compile(Model(), backend="kiln"))
    with pytest.raises(ValueError, match="already compiled, with dynamic=None"):
        kiln.torch.compile(kiln.torch.compile(Model()), dynamic=True)


class Featured(Stack):
    def features(self, x):
        return super().forward(x)

    def forward(self, x):
        return self.features(x.sin()).cos()


def test_blocks_behind_a_method_and_within_an_expression(device):
    with torch.no_grad():
        assert check(Featured(map(Light, range(3))), device) == 3


class Binding(Stack):
    def forward(self, x, state):
        state.scaled = negated.__get__(state)
        x = x.sin()
        for block in self.blocks:
            x = block(x)
        return state.scaled(x)


def test_a_method_that_forward_binds_to_an_argument(device):
    state = State()
    state.weight = 2
    with torch.no_grad():
        assert check(Binding([Light(), Light()]), device, state) == 3


# The bodies of methods, and how many parts each has. `self.body` holds the blocks.
BODIES = {
    "y = x.sin()\nfor b in self.body.blocks: x = b(x)\nreturn x + y": 2,
    "if flag: return x.sin()\ny = x * 2\nreturn self.body(x) + y": 2,
    "if flag: y = x.sin()\nx = self.body(x)\nreturn x + y if flag else x": 2,
    "if flag:\n y = x + 1\n x = self.body(y)\n x += y\nelse:\n y = x * 2\nreturn x - y": 4,
    "with torch.no_grad():\n y = x.cos()\n x = self.body(x)\nreturn x, y": 1,
    "f = lambda: x * 2\nx = x + 1\ny = f()\nx = self.body(x)\nreturn y + f()": 2,
    "y = x + 1\nx = self.body(y)\ndel y\nreturn x * 2": 1,
    "blocks = self.body.blocks[:2]\nfor b in blocks: x = b(x)\nreturn x * len(self.body.blocks)": 1,
    "try:\n x = self.body(x) / 0 + 1 // 0\nexcept ZeroDivisionError:\n x = -x\nreturn x + 1": 1,
    "return x.add_(1) * 1 + self.body(x)": 0,
    "return self.body(x + 1).sum() if flag else x": 0,
    "ys = [x + i for i in range(2)]\nx = self.body(x)\nreturn sum(y * x for y in ys)": 2,
    "(y := x + 1).sin()\nx = self.body(x)\nreturn y, x": 1,
    "import math\nx = self.body(x * math.pi)\nreturn x * math.e": 2,
    "try: 1 // 0\nexcept Exception as y: pass\ny = x + 1\nreturn self.body(y) * 2": 1,
    "ys = [torch for torch in (x, x)]\nreturn torch.sin(self.body(ys[0]))": None,
    "x = self.body(x + 1)\nreturn sorted(locals())": None,
}


def method_with(body, monkeypatch):
    lines = ["@torch.enable_grad()", "def forward(self, x, flag=False):"]
    lines = [f"{x}\n" for x in (*lines, *(f"    {x}" for x in body.splitlines()))]
    monkeypatch.setitem(linecache.cache, "<body>", (0, None, lines, "<body>"))
    exec(compile("".join(lines), "<body>", "exec"), scope := {"torch": torch})
    return scope["forward"], lines


def split_parts(method, model):
    parts, holders = [], {id(x) for x in model.modules()}
    change = functools.partial(
        split, module=model, holders=holders, compile_part=lambda x: parts.append(x) or x
    )
    return under_decorators(method, change), parts


@pytest.mark.parametrize("body", BODIES, ids=range(len(BODIES)))
def test_a_split_method_does_the_same(body, monkeypatch):
    model = nn.ModuleDict({"body": Stack(map(Light, range(3)))})
    method, _ = method_with(body, monkeypatch)
    ours, parts = split_parts(method, model)
    assert (ours and len(parts)) == BODIES[body]
    for flag in ((), (True,)) if ours else ():
        torch.testing.assert_close(*(f(model, torch.ones(8), *flag) for f in (ours, method)))


LOOPS = {
    "for b in self.blocks: x = b(x)": True,
    "for b in self.blocks[:2]:\n y = b(x, flag)\n x = y[0]": True,
    "for i in range(2):\n b = self.blocks[i]\n x = checkpoint(b, x)": True,
    "for b in self.blocks: y = b(x)": False,
    "for b in self.blocks: y = torch.add(y, b(x))": False,
    "for i, b in enumerate(self.blocks):\n y = x[i]\n y = b(y)": False,
    "for b in self.others: x = b(x)\nreturn [b(flag) for b in self.blocks]": False,
}


@pytest.mark.parametrize("body", LOOPS, ids=range(len(LOOPS)))
def test_a_chain_is_told_from_other_loops(body, monkeypatch):
    monkeypatch.setattr(Towers, "forward", method_with(body, monkeypatch)[0])
    model = Towers([Light(), Light()])
    assert chained_children(model, set(map(id, model.modules()))) == [model.blocks] * LOOPS[body]


def test_a_method_whose_source_has_changed_is_not_split(monkeypatch):
    model = nn.ModuleDict({"body": Stack(map(Light, range(3)))})
    method, lines = method_with("return self.body(x) + 1", monkeypatch)
    assert split_parts(method, model)[0]
    lines[-1] = lines[-1].replace("1", "2")
    assert not split_parts(method, model)[0]


def test_without_source_the_modules_are_still_compiled(device):
    exec(inspect.getsource(Model), scope := {"nn": nn, "Block": Light})
    with torch.no_grad():
        check_pair(*pair(scope["Model"](), device), torch.arange(4, device=device))
    assert traces() == 3
