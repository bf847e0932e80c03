"""How a kernel or a `kiln.jit` function stands in TorchDynamo's graph."""

from typing import Any

import torch

from kiln import _frameworks, _kiln, _torch
from kiln._arguments import map_leaves


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(token: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Dynamo does not look inside, and AOTAutograd finds only `kiln::launch` there."""
    owner = _frameworks.by_token[token]
    if isinstance(owner, _kiln.Launcher):
        return _torch.launch(owner._program, arguments, **keywords)  # type: ignore[attr-defined]
    arguments, keywords = map_leaves(_fixed, "", (arguments, keywords))
    return owner(*arguments, **keywords)


def _fixed(_: str, leaf: Any) -> Any:
    """An integer is compiled in, so PyTorch must guard on its value."""
    return int(leaf) if isinstance(leaf, torch.SymInt) else leaf
