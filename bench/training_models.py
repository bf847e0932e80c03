"""The models that bench/training.py trains, each with a batch."""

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
    torch.manual_seed(0)
    with torch.device(device):
        model = kind.from_pretrained(weights) if trained and weights else kind(config)
    model.config.use_cache = False
    return model.train()


def batch_for(model: Any, device: str, tokens: int, length: int) -> Batch:
    """An image counts as `length` tokens."""
    rows = tokens // length
    if isinstance(model, ViTForImageClassification):
        images = torch.randn(rows, 3, 224, 224, device=device)
        return {"pixel_values": images, "labels": torch.randint(1000, [rows], device=device)}
    ids = torch.randint(model.config.vocab_size, [rows, length], device=device)
    batch = {"input_ids": ids, "labels": ids.clone()}
    if isinstance(model, DistilBertForMaskedLM):
        lengths = torch.randint(length // 2, length, [rows, 1], device=device)
        batch["attention_mask"] = torch.arange(length, device=device) < lengths
    return batch


class Trainer:
    """AdamW, under bf16 autocast on a GPU. The model and the optimizer's step are compiled."""

    def __init__(self, model: Any, backend: str) -> None:
        self.model = model
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
        self._forward: Callable[..., Any] = model
        self._update: Callable[[], Any] = self._optimizer.step
        if backend != "eager":
            self._forward = torch.compile(model, backend=backend)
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
