"""Shows the inner loops of each workload's Arm code, and their cycles on Neoverse V2 by llvm-mca.

An inner loop is one with float vector arithmetic, and with no such loop inside it. A spill is a
vector register that it stores to the stack or loads from there.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import networkx as nx
from workloads import WORKLOADS

import kiln

LLVM = Path(__file__).parents[2] / ".pixi/envs/default/bin"
BRANCH = re.compile(r"(b|b\.\w+|[ct]bn?z)\s.*?0x([0-9a-f]+)$")
VECTOR = re.compile(r"f(add|sub|mul|ml[as]|max|min|div|cvt)\w*\s+[vz]\d")
SCALAR = re.compile(r"f(add|sub|mul|n?madd|n?msub|max|min|div)\w*\s+[sd]\d")
SPILL = re.compile(r"(ld|st)u?[rp]\s+(q\d.*\[(sp|x29)\b|z\d)")

type Code = dict[int, str]


def llvm(tool: str, *arguments: str | Path, text: str = "") -> str:
    command = [LLVM / f"llvm-{tool}", *arguments]
    return subprocess.run(command, input=text, text=True, capture_output=True, check=True).stdout


def disassemble(artifact: bytes) -> Code:
    """Reads all of it as code. The plan and the constants form no loops of vector arithmetic."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(artifact)
        llvm("objcopy", "-I", "binary", "-O", "elf64-littleaarch64", file.name)
        listing = llvm("objdump", "-Dz", "-j", ".data", "--no-show-raw-insn", file.name)
    lines = re.findall(r"^ *([0-9a-f]+):\s+(.*?)\s*(?:<.*|//.*)?$", listing, re.MULTILINE)
    return {int(address, 16): text for address, text in lines}


def control_flow(code: Code) -> nx.DiGraph:
    flow = nx.DiGraph()
    for address, text in code.items():
        if branch := BRANCH.match(text):
            flow.add_edge(address, int(branch[2], 16))
        if text and text.split()[0] not in ("b", "br", "ret", "udf"):
            flow.add_edge(address, address + 4)
    return flow.subgraph(code)


def inner_loops(code: Code, flow: nx.DiGraph) -> Iterator[list[str]]:
    for loop in nx.strongly_connected_components(flow):
        body = [code[address] for address in sorted(loop)]
        if len(loop) == 1 or not any(map(VECTOR.match, body)):
            continue
        head = min((x for x in loop if set(flow.predecessors(x)) - loop), default=min(loop))
        inside = nx.DiGraph(flow.subgraph(loop))
        inside.remove_edges_from(list(inside.in_edges(head)))
        yield from list(inner_loops(code, inside)) or [body]


def cycles(body: list[str]) -> float:
    """For one pass through every instruction of the loop, with branches and calls left out."""
    straight = [x for x in body if not BRANCH.match(x) and not x.startswith(("adr", "bl"))]
    report = llvm("mca", "-mtriple=aarch64", "-mcpu=neoverse-v2", text="\n".join(straight))
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="host:aarch64-sve2")
    parser.add_argument("--filter", "-k", default="", metavar="REGEX")
    parser.add_argument("--list", action="store_true", help="print each loop too")
    options = parser.parse_args()
    print(f"{'workload':20} instructions vector scalar spills cycles")
    for workload in WORKLOADS:
        if not re.search(options.filter, workload.name):
            continue
        graph = workload.graph("f32", *workload.dims("cpu", "large"))
        code = disassemble(kiln.compile_artifact(graph, options.target, cache=False))
        loops = list(inner_loops(code, control_flow(code)))
        if not loops:
            print(f"{workload.name:20} no loop has float vector arithmetic")
        for body in loops:
            counts = (sum(bool(kind.match(x)) for x in body) for kind in (VECTOR, SCALAR, SPILL))
            print(f"{workload.name:20} {len(body):12}", *(f"{n:6}" for n in counts), end=" ")
            print(f"{cycles(body):6.1f}")
            if options.list:
                print(*body, sep="\n")


if __name__ == "__main__":
    main()
