"""Trains a small model with an installed kiln, and compiles for CUDA with PyTorch's own NVRTC."""

import copy
import importlib.metadata
import subprocess
import sys
from pathlib import Path

import torch


def losses(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    history = []
    for _ in range(20):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        history.append(loss.detach())
    return torch.stack(history)


def kiln_command(*arguments: str) -> str:
    return subprocess.check_output([Path(sys.prefix, "bin/kiln"), *arguments], text=True)


def check_training() -> None:
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 10))
    x, y = torch.randn(128, 32), torch.randint(10, (128,))
    expected = losses(copy.deepcopy(model), x, y)
    # Nothing has imported kiln, so this goes through the entry point.
    actual = losses(torch.compile(model, backend="kiln", fullgraph=True), x, y)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert actual[-1] < actual[0] / 2
    report = importlib.import_module("kiln.torch").report()
    assert [graph.origins["compiled"] > 0 for graph in report] == [True, True], str(report)
    print(f"PyTorch {torch.__version__}: the loss fell from {actual[0]:.3f} to {actual[-1]:.3f}")


def check_one_openmp() -> None:
    maps = Path("/proc/self/maps").read_text().splitlines()
    libraries = {line.split()[-1] for line in maps if "/libgomp" in line}
    assert len(libraries) == 1, libraries


def check_nvrtc() -> None:
    import kiln

    (nvrtc,) = [d for d in importlib.metadata.distributions() if "cuda-nvrtc" in d.name]
    ending = "/nvrtc-" + ".".join(nvrtc.version.split(".")[:2])
    assert kiln_command("--version").rstrip().endswith(ending)
    graph = kiln.GraphBuilder()
    graph.output("y", graph.input("x", "f32", [64, 1000]).softmax())
    for sm in (75, 90, 103, 121):  # NVRTC 12.8 does not know the last two.
        assert kiln.compile(graph, target=f"cuda:sm_{sm}").fingerprint.endswith(ending)
    print(f"{nvrtc.name} {nvrtc.version} compiles for CUDA")


if __name__ == "__main__":
    check_training()
    check_one_openmp()
    check_nvrtc()
