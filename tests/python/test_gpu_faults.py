"""No fault on a GPU goes unreported. Each case has a process of its own, since most end badly."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("gpu")

PRELUDE = """
import os, time, torch, kiln
from sample_graphs import lookup
kernel = kiln.compile(lookup(), target="cuda")
table, ids = torch.ones(16, device="cuda"), torch.zeros(4096, dtype=torch.long, device="cuda")
def replay_badly(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    ids.fill_(99)
    graph.replay()
"""


def run(script):
    pytest.importorskip("torch")
    command = [sys.executable, "-c", PRELUDE + script]
    folder = Path(__file__).parent
    return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=folder)


@pytest.mark.parametrize(
    "script",
    [
        "bad = ids + 99; kernel(table, ids); torch.cuda._sleep(500_000_000); kernel(table, bad)",
        "kernel(table, ids + 99); del kernel; kiln.compile(lookup(), target='cuda')",
        "replay_badly(lambda: kernel(table, ids))",
    ],
    ids=["queued", "freed", "replayed"],
)
def test_a_fault_that_nobody_took_fails_the_exit(script):
    result = run(script)
    assert result.returncode == 3
    assert result.stderr.count("an index is out of range") == 1


def test_a_fault_in_a_replay_is_told_without_another_call_and_can_be_taken():
    result = run("""
replay_badly(lambda: kernel(table, ids))
torch.cuda.synchronize()
time.sleep(1.5)
os.write(2, b"later")
try:
    kernel.check()
except kiln.FaultError:
    print("taken")
""")
    assert (result.returncode, result.stdout) == (0, "taken\n")
    assert result.stderr.endswith("an index is out of range\nlater")


@pytest.mark.parametrize(
    "call",
    [
        "kernel(table, ids + 99)",
        "kernel(table[::2], ids + 99)",
        "replay_badly(lambda: kernel(table, ids))",
    ],
    ids=["direct", "another layout", "replayed"],
)
def test_an_asserting_kernel_fails_the_next_synchronization(call):
    result = run(f"""
kernel._assert_faults('100% "mine"')
kernel(table, ids)
torch.cuda.synchronize()
{call}
try:
    torch.cuda.synchronize()
except RuntimeError as error:
    print(error, flush=True)
os._exit(0)
""")
    assert "device-side assert" in result.stdout
    assert result.stderr.count('Assertion `100% "mine": an index is out of range`') == 1


def test_an_asserting_product_fails_the_next_synchronization():
    result = run("""
g = kiln.GraphBuilder()
a = g.input("a", "bf16", [4096, 4096])
g.output("y", a @ a + a.index_select(g.input("ids", "i64", [4096]), axis=0))
kernel = kiln.compile(g, target="cuda")
kernel._assert_faults("mine")
kernel(torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda"), ids + 4096)
torch.cuda.synchronize()
""")
    assert result.returncode == 1
    assert "mine: an index is out of range" in result.stderr


def test_the_backend_names_the_op():
    result = run("""
embed = lambda: torch.nn.functional.embedding(ids, table[:, None]) * 2
replay_badly(torch.compile(embed, backend="kiln"))
torch.cuda.synchronize()
""")
    assert "device-side assert" in result.stderr
    assert any("embedding" in x and "out of range" in x for x in result.stderr.splitlines())
