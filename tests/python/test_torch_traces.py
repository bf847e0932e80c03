"""A stored trace stands for a graph only where it is right, and can do nothing but compute."""

import contextlib
import gc
import json
import os
import pty
import random
import subprocess
import sys
import warnings
import zlib
from pathlib import Path

import pytest

import kiln

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
import torch_changes  # noqa: E402
import torch_trace_fuzzer  # noqa: E402
from kiln.torch import _custom_ops  # noqa: E402
from torch_checks import check, compiled, stories  # noqa: E402

from kiln import _trace_store  # noqa: E402

F = torch.nn.functional


def start_afresh():
    torch.compiler.reset()
    kiln.torch.report(clear=True)


@pytest.mark.parametrize("program", torch_changes.PROGRAMS, ids=lambda x: x.__name__)
def test_a_changed_program_never_gets_a_wrong_hit(program):
    changes, choices = torch_changes.PROGRAMS[program]
    rng = random.Random(os.getenv("CHANGE_SEED", "0"))
    positions, seen = dict.fromkeys(choices, 0), {}
    for _ in range(1 + changes):
        settings = {name: choices[name][i] for name, i in positions.items()}
        start_afresh()
        with warnings.catch_warnings(action="ignore"):
            actual = program(compiled, **settings)
        expected = program(lambda function, **_: function, **settings)
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=f"{settings}: {{}}".format)
        state, story = tuple(positions.values()), stories()[-1]
        assert state not in seen or story.startswith("from") or "not stored" in seen[state], story
        assert settings.get("saved") is None or "not stored" in story
        seen[state] = story
        name = rng.choice(list(choices))
        positions[name] = (positions[name] + rng.randrange(1, len(choices[name]))) % len(
            choices[name]
        )
    assert sum("not stored" not in story for story in seen.values()) > len(seen) / 5


@pytest.mark.parametrize("program", torch_changes.TURNS, ids=lambda x: x.__name__)
def test_a_change_beyond_the_graph_is_seen(program):
    for value in torch_changes.TURNS[program]:
        start_afresh()
        expected = program(lambda function: function, value)
        torch.testing.assert_close(program(compiled, value), expected)


def test_what_the_garbage_collector_runs_is_not_in_the_key():
    def callback(*_):
        pass

    gc.callbacks.append(callback)
    try:
        with _custom_ops._users_code() as code:
            lists = []
            for _ in range(3 * gc.get_threshold()[0]):
                lists += [[]]
    finally:
        gc.callbacks.remove(callback)
    assert not code
    assert gc.isenabled()


def test_a_groups_size_and_a_rule_for_sharding_are_seen():
    from torch.distributed import _functional_collectives as collectives
    from torch.distributed import tensor
    from torch.distributed.tensor import debug, experimental
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def total(x):
        return collectives.all_reduce(x, "sum", torch.distributed.group.WORLD)

    def sharded(x):
        return x.sinc()

    for size in (2, 4):
        start_afresh()
        torch.distributed.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
        try:
            compiled(total)(torch.ones(2))
            assert stories()[0].startswith("made here, since")
            mesh = tensor.init_device_mesh("cpu", (size,))
            x = tensor.DTensor.from_local(torch.ones(2, 2), mesh, [tensor.Shard(0)])
            for place in (tensor.Shard(0), tensor.Replicate()) if size == 2 else ():
                start_afresh()
                register = experimental.register_sharding(torch.ops.aten.sinc.default)
                register(lambda _, place=place: [([place], [place])])
                debug._clear_python_sharding_prop_cache()
                debug._clear_fast_path_sharding_prop_cache()
                assert compiled(sharded)(x).placements == sharded(x).placements
        finally:
            torch.distributed.destroy_process_group()


@pytest.mark.parametrize("step", ["_trace_key._gpus", "_trace_format.write"])
def test_a_graph_compiles_though_its_key_or_its_record_fails(step, monkeypatch):
    start_afresh()
    monkeypatch.setattr(f"kiln.torch.{step}", lambda *_: 1 // 0)
    with torch.compiler.config.patch(cache_key_tag=step):
        torch.testing.assert_close(compiled(sample)(x := torch.rand(3, 5)), sample(x))
    assert stories()[0].startswith("made here, not stored: ZeroDivisionError")


def views(x):
    y = x.exp()
    return y[0], y.transpose(0, 1), y.view(-1), x[1:]


def checkpointed(x):
    return torch.utils.checkpoint.checkpoint(lambda y: F.dropout(y.sin()), x, use_reentrant=False)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [views, checkpointed])
def test_a_second_start_gives_the_same_bits(device, function, dynamic):
    x, results = torch.randn(5, 11, device=device), []
    for story in ("made here, since", "from"):
        start_afresh()
        torch.manual_seed(0)
        y = x.clone().requires_grad_()
        outputs = compiled(function, dynamic=dynamic)(y)
        results.append(
            torch_changes.with_gradients(list(outputs), y) if device == "cpu" else outputs
        )
        assert stories()[0].startswith(story)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert "AOTAutograd" not in kiln.torch.report().phases
    assert not any("compiled" in graph.origins for graph in kiln.torch.report())


def test_a_stored_trace_brings_its_guards(device):
    def function(x):
        return F.avg_pool1d(x, 2, ceil_mode=True).sum() * 1.25

    for lengths in ([8, 9], [10, 13, 2, 3], [3, 12]):
        start_afresh()
        ours = compiled(function, dynamic=True)
        for length in lengths:
            x = torch.randn(2, length, device=device)
            torch.testing.assert_close(ours(x), function(x))


def test_a_compiled_optimizer_starts_from_a_stored_trace(device):
    weights = []
    for _ in range(2):
        start_afresh()
        weights.append(torch.nn.Parameter(torch.ones(13, device=device)))
        weights[-1].grad = torch.arange(13.0, device=device) * len(weights)
        torch.compile(torch.optim.SGD(weights[-1:], lr=0.5).step, backend="kiln")()
        assert weights[-1].equal(1 - 0.5 * weights[-1].grad)
    assert all(story.startswith("from") for story in stories())


def test_the_report_says_why_a_trace_missed(device):
    def function(x):
        return (x @ x).sin() * 1.75

    x = torch.ones(4, 4, device=device)
    compiled(function)(x)
    start_afresh()
    with torch.autocast(device, torch.bfloat16):
        compiled(function)(x)
    assert stories() == ["made here, since this function's last one differs in autocast"]
    assert {"Dynamo", "AOTAutograd", "planning", "kernels"} <= kiln.torch.report().phases.keys()
    assert "  trace made here" in str(kiln.torch.report())


def test_what_has_no_form_as_data_is_traced_and_reported(device):
    def branch(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])

    def shout(x):
        torch.ops.aten._print("done")
        return x + 1

    for function, reason in ((branch, "cond"), (shout, "may not call")):
        for _ in range(2):
            start_afresh()
            x = torch.randn(2, 3, device=device)
            torch.testing.assert_close(compiled(function)(x), function(x))
            assert "not stored" in stories()[0] and reason in stories()[0]


def test_a_trace_does_not_outlive_a_method_that_was_added_to_tensors(device, monkeypatch):
    for factor in (2, 3):
        start_afresh()
        monkeypatch.setattr(torch.Tensor, "scaled", lambda x, k=factor: x * k, raising=False)
        check(lambda x: x.scaled() + 1, torch.ones(3, device=device))


def test_pytorchs_own_cache_stays_empty(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    check(lambda x: x.cos() * 2.75, torch.randn(3, device=device, requires_grad=True))
    assert not list(tmp_path.glob("aotautograd/*"))


def test_pytorchs_switch_turns_traces_off(device):
    with (
        torch.compiler.config.patch(force_disable_caches=True),
        warnings.catch_warnings(action="ignore"),
    ):
        check(lambda x: x.cos() * 3.75, torch.randn(3, device=device))
    assert stories() == ["made here, not stored: PyTorch's caches are off"]


def test_ranks_that_start_together_trace_each_graph_once(tmp_path):
    jobs = ["alone:16", "data_parallel:2", "tensor_parallel:2", "tensor_parallel:2", "overlapped:2"]
    address = f"unix:{tmp_path}/socket"
    serve = [kiln.PROGRAM, "serve", f"--listen={address}", f"--cache-dir={tmp_path}/cache"]
    script = [sys.executable, Path(__file__).with_name("torch_ranks.py"), tmp_path, *jobs]
    environment = os.environ | {"KILN_SERVER": address, "KILN_DISK_CACHE": "0"}
    with subprocess.Popen(serve, stderr=subprocess.DEVNULL) as server:
        try:
            lines = subprocess.check_output(script, env=environment, text=True).splitlines()
        finally:
            server.terminate()
    alone, buckets, _, sharded, _ = (json.loads(x) for x in lines if x.startswith("[["))
    for ranks in (alone, buckets):
        assert {len(graphs) for graphs in ranks} == {2}
        for graph in zip(*ranks, strict=True):
            assert sorted(story.split()[0] for story in graph) == ["from"] * (len(ranks) - 1) + [
                "made"
            ]
    if torch.__version__ >= "2.16":  # Before, Dynamo hides a DTensor's placements in a closure.
        assert sharded == [["from the server"]] * 2


def sample(x):
    return x[:, 1:].t().cumprod(0) * 2


@contextlib.contextmanager
def edited(*replacements):
    """Stores the trace of `sample` with its JSON edited, for the body to start from."""
    start_afresh()
    compiled(sample)(torch.ones(3, 5))
    with _trace_store.claim(kiln.torch.report()[0].trace_key) as claim:
        text = zlib.decompress(claim.trace).decode()
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        claim.put(zlib.compress(text.encode()))
    start_afresh()
    yield
    with _trace_store.claim(kiln.torch.report()[0].trace_key) as again:
        again.put(claim.trace)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"plans":', '"plans"', "JSONDecodeError"),
        ('"key":"', '"key":"0', "another key"),
        ('"arg0_1"', json.dumps("a = __import__('this')"), "is not a name"),
        ('"kernel":0', '"kernel":9', "a kernel that the pass lacks"),
        ('"kernel":0', '"kernel":"0"', "wrong fields"),
        ('"num_outputs":1', '"num_outputs":"__import__(\'this\')"', "holds the text"),
        ('"num_outputs":1', '"make_runtime_safe":1', "is no field"),
        ('"ViewAndMutationMeta"', '"Popen"', "KeyError"),
        ('"guards":true', '"guards":["Formula",{"op":"eval","operands":["tuple","1"]}]', "eval"),
        ('"guards":true', '"guards":["Op",{"name":"aten.from_file.default"}]', "may not call"),
        ('"guards":true', '"guards":["Op",{"name":"aten.manual_seed.default"}]', "may not call"),
        (
            '"guards":true',
            '"guards":["Op",{"name":"profiler._record_function_exit.default"}]',
            "may",
        ),
    ],
)
def test_a_damaged_trace_is_a_miss_and_is_replaced(old, new, complaint):
    x = torch.rand(3, 5)
    with edited((old, new)):
        for story in (complaint, "from"):
            start_afresh()
            torch.testing.assert_close(compiled(sample)(x), sample(x))
            assert story in stories()[0]


@pytest.mark.parametrize(
    "view", [([9], [1], 0), ([2], [1], -1), ([3], [2**62], 0), ([1], [1], 2**62)]
)
def test_a_view_cannot_leave_its_storage(view):
    from kiln.torch._codegen import evaluate
    from kiln.torch._steps import Formula, Symbol

    def take(shape, strides, offset):
        formula = Formula("view", (Symbol("x"), tuple(shape), tuple(strides), offset))
        return evaluate(formula, {"x": torch.arange(8.0)})

    assert take([2], [3], 4).tolist() == [4, 7]
    with pytest.raises((kiln.InvalidError, RuntimeError), match=r"storage|overflow"):
        take(*view)


def test_random_damage():
    start_afresh()
    outcomes = torch_trace_fuzzer.fuzz(range(200))
    assert outcomes["missed"] > 50 and outcomes["ran"] > 10


def test_a_trace_names_a_gpu_by_its_place_and_not_its_ordinal(monkeypatch):
    from kiln.torch._codec import Codec
    from kiln.torch._description import Describer, Unstorable

    def describe(current, *ordinals):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
        describer = Describer()
        description = describer.value([torch.device("cuda", x) for x in ordinals])
        return description, Codec([], describer.shared, lambda _: None)

    (first, writer), (second, reader) = describe(0, 0, 1), describe(5, 5, 3)
    assert first == second != describe(3, 5, 3)[0]
    devices = [torch.device("cuda", 1), torch.device("cpu"), torch.device("cuda", 0)]
    assert [str(x) for x in reader.decode(writer.encode(devices))] == ["cuda:3", "cpu", "cuda:5"]
    with pytest.raises(Unstorable, match="cuda:2"):
        writer.encode(torch.device("cuda", 2))


def test_a_terminal_sees_progress_and_a_pipe_does_not(monkeypatch, capfd):
    from kiln.torch import _progress

    def slow(x):
        return x.tanh() * 4.25

    def backend(module, inputs):
        shown.append(os.read(terminal, 1000) if sys.stderr.isatty() else None)
        return kiln.torch.backend(module, inputs)

    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    (terminal, screen), shown = pty.openpty(), []
    with open(screen, "w") as stream, open(terminal, "rb"):
        for stderr in (sys.stderr, stream):
            start_afresh()
            with contextlib.redirect_stderr(stderr):
                _progress.watch_dynamo()
                torch.compile(slow, backend=backend)(torch.ones(3))
        stream.write("next")
        stream.flush()
        shown.append(b"")
        while not shown[-1].endswith(b"next"):
            shown[-1] += os.read(terminal, 1000)
    start_afresh()
    assert shown[0] is None and "kiln:" not in capfd.readouterr().err
    assert b"kiln: compiling for " in shown[1]
    assert shown[2].endswith(b"\r\x1b[Knext")


def test_a_custom_op_is_rehearsed_in_the_grad_mode_of_its_call():
    x, w = torch.ones(2), torch.ones(2, requires_grad=True)
    for factor in (2, 3):
        start_afresh()
        with torch.library._scoped_library("kiln_modes", "FRAGMENT") as library:
            library.define("scale(Tensor x) -> Tensor")
            body = lambda x, k=factor: x * (k if torch.is_grad_enabled() else 1)  # noqa: E731
            library.impl("scale", body, "CompositeImplicitAutograd")
            assert compiled(lambda x, w: torch.ops.kiln_modes.scale(x) * w)(x, w)[0] == factor


def test_importing_the_package_leaves_dynamo_alone():
    code = "import sys, kiln.torch; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
