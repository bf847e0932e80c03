"""The models that bench/training.py trains, each with a batch, and a trainer."""

import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    DistilBertConfig,
    DistilBertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    ViTConfig,
    ViTForImageClassification,
)

type Batch = dict[str, torch.Tensor]

STEPS_IN_A_TURN = {"cpu": 1, "cuda": 10}

# The class, its config, and the name of any trained weights.
MODELS: dict[str, tuple[Any, Any, str | None]] = {
    "distilgpt2": (GPT2LMHeadModel, GPT2Config(n_layer=6), "distilbert/distilgpt2"),
    "distilbert": (DistilBertForMaskedLM, DistilBertConfig(), "distilbert/distilbert-base-uncased"),
    "llama": (
        LlamaForCausalLM,
        LlamaConfig(
            vocab_size=8192,
            hidden_size=512,
            intermediate_size=1408,
            num_hidden_layers=4,
            num_attention_heads=8,
            num_key_value_heads=4,
        ),
        None,
    ),
    "vit": (
        ViTForImageClassification,
        ViTConfig(
            hidden_size=384,
            intermediate_size=1536,
            num_hidden_layers=6,
            num_attention_heads=6,
            num_labels=1000,
            problem_type="single_label_classification",
        ),
        None,
    ),
}


def build(name: str, device: str, trained: bool) -> Any:
    kind, config, weights = MODELS[name]
    return build_from(kind, config, device, weights if trained else None)


def build_from(kind: Any, config: Any, device: str, weights: str | None = None) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        model = kind.from_pretrained(weights) if weights else kind(config)
    model.config.use_cache = False
    return model.train()


def batch_for(model: Any, device: str, tokens: int, length: int) -> Batch:
    """An image counts as `length` tokens."""
    rows = tokens // length
    if isinstance(model, ViTForImageClassification):
        side = model.config.image_size
        images = torch.randn(rows, 3, side, side, device=device)
        return {"pixel_values": images, "labels": torch.randint(1000, [rows], device=device)}
    ids = torch.randint(model.config.vocab_size, [rows, length], device=device)
    batch = {"input_ids": ids, "labels": ids.clone()}
    if isinstance(model, DistilBertForMaskedLM):
        lengths = torch.randint(length // 2, length, [rows, 1], device=device)
        batch["attention_mask"] = torch.arange(length, device=device) < lengths
    return batch


class Trainer:
    """AdamW, under bf16 autocast on a GPU. The model and the optimizer's step are compiled.

    With `fused`, that step is eager mode's fused one.
    """

    def __init__(self, model: Any, backend: str, fused: bool = False) -> None:
        self.model = model
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=fused or None)
        self._forward: Callable[..., Any] = model
        self._update: Callable[[], Any] = self._optimizer.step
        if backend != "eager":
            self._forward = torch.compile(model, backend=backend)
        if backend != "eager" and not fused:
            self._update = torch.compile(self._optimizer.step, backend=backend)

    def differentiate(self, batch: Batch) -> Any:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.model.device.type == "cuda"):
            output = self._forward(**batch)
        output.loss.backward()
        return output

    def update(self) -> None:
        self._update()
        self._optimizer.zero_grad()

    def step(self, batch: Batch) -> torch.Tensor:
        loss: torch.Tensor = self.differentiate(batch).loss.detach()
        self.update()
        return loss

    def time(self, batch: Batch, steps: int = 1) -> float:
        """Seconds for each step. The last one's loss is left in `loss`."""
        device = torch.get_device_module(self.model.device)
        device.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.loss = self.step(batch)
        device.synchronize()
        return (time.perf_counter() - start) / steps

    def turn(self, batch: Batch) -> float:
        """The same, for trainers in several processes that take turns."""
        if self.model.device.type == "cpu":
            time.sleep(0.3)  # The last trainer's OpenMP threads spin for 0.2 s.
        return self.time(batch, STEPS_IN_A_TURN[self.model.device.type])
