"""An ordinary DistributedDataParallel job. Only the backend's name and the report are kiln's.

KILN_SERVER=... torchrun --nproc-per-node 4 train.py
"""

import os

import kiln.torch
import torch
import torch.distributed as dist
from torch import nn

WIDTH, CLASSES, STEPS = 64, 10, 40


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU())
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The loss. The label is the largest of the first few features."""
        return nn.functional.cross_entropy(self.head(x + self.hidden(x)), x[:, :CLASSES].argmax(1))


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    torch.manual_seed(dist.get_rank())

    model = nn.parallel.DistributedDataParallel(Classifier().to(device))
    forward = torch.compile(model, backend="kiln")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(STEPS):
        loss = forward(torch.randn(128, WIDTH, device=device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            say(f"step {step}: loss {loss.item():.3f}")
        if step == STEPS // 2:
            keys = {key for graph in kiln.torch.report(clear=True) for key in graph.keys}
            say(f"halfway, kernels in use: {len(keys)}")

    # Evaluation is a new graph, so this needs a compiler again.
    with torch.no_grad():
        say(f"final loss {forward(torch.randn(128, WIDTH, device=device)).item():.3f}")
    say(str(kiln.torch.report()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
