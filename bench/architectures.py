"""Other people's models, unedited and built from configs, each with a batch.

A GPU gets real widths in bf16, and batches that fill it. The host gets a small copy in f32.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
import torchvision
import transformers
from transformers.models.auto import modeling_auto

type Batch = dict[str, Any]

DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}

_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_1B = _LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_LLAMA_8B = _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2}
_QWEN_30B = {"hidden_size": 2048, "head_dim": 128, "num_hidden_layers": 2}

# Each has its name in a library, what differs from that library's config, and a GPU's batch.
NAMED: dict[str, tuple[str, dict[str, Any], tuple[int, int]]] = {
    "llama-1b": ("hf:llama", _LLAMA_1B | {"tie_word_embeddings": True}, (4, 2048)),
    "llama-1b-padded": ("hf:llama", _LLAMA_1B | {"tie_word_embeddings": True}, (4, 2048)),
    "llama-8b": ("hf:llama", _LLAMA_8B, (2, 4096)),
    "qwen3-30b": ("hf:qwen3_moe", _QWEN_30B, (2, 4096)),
    "gpt2-medium": ("hf:gpt2", {"n_embd": 1024, "n_head": 16, "n_layer": 24}, (16, 1024)),
    "bert": ("hf:bert", {"num_hidden_layers": 12}, (64, 512)),
    "vit-b16": ("hf:vit", {"num_hidden_layers": 12}, (128, 224)),
    "resnet-50": ("torchvision:resnet50", {}, (128, 224)),
    "llama-1b-token": ("hf:llama", _LLAMA_1B | {"tie_word_embeddings": True}, (1, 512)),
}

# Rows and their length, or images and their side.
_TEXT_BATCHES = {"cpu": (4, 128), "cuda": (16, 512)}
_IMAGE_BATCHES = {"cpu": (4, 224), "cuda": (128, 224)}
_CLASSES = 1000
_CACHED_POSITIONS = 1024
# Of a model that is not in NAMED, and of any on the host.
_MOST_LAYERS = 4
_HOSTS_WIDTH = 512
_DEPTHS = "num_hidden_layers decoder_layers num_decoder_layers"
_WIDTHS = """hidden_size intermediate_size moe_intermediate_size shared_expert_intermediate_size
    ffn_dim d_ff dim hidden_dim num_attention_heads num_key_value_heads"""


@dataclass
class Job:
    model: torch.nn.Module
    batch: Batch
    loss: Callable[[Callable[..., Any], Batch], torch.Tensor]  # Of the model or its compiled form.


def build(name: str, device: str) -> Job:
    """`name` is in NAMED, or is `hf:MODEL_TYPE`, `timm:NAME` or `torchvision:NAME`."""
    source, changes, batch = NAMED.get(name, (name, {}, None))
    library, _, kind = source.partition(":")
    sizes = batch if device == "cuda" or name.endswith("token") else None
    torch.manual_seed(0)
    if library == "hf":
        return from_config(_config(kind, changes, device), device, sizes, name.endswith("padded"))
    with torch.device(device):
        make = timm.create_model if library == "timm" else torchvision.models.get_model
        model = make(kind).to(DTYPES[device]).train()
    rows, side = sizes or _IMAGE_BATCHES[device]
    side = getattr(model, "default_cfg", {}).get("input_size", [side])[-1]
    return Job(model, _images(rows, side, device), _classifiers_loss)


def trainer(job: Job, forward: Callable[..., Any]) -> Callable[[], torch.Tensor]:
    optimizer = torch.optim.AdamW(job.model.parameters(), lr=1e-5, fused=True)

    def step() -> torch.Tensor:
        loss = job.loss(forward, job.batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def decoder(job: Job, forward: Callable[..., Any]) -> Callable[[], torch.Tensor]:
    """Greedy, from a static cache that holds a prompt. It goes back to the prompt when full."""
    model: Any = job.model.eval()
    prompt = job.batch["input_ids"]
    cache = transformers.StaticCache(model.config, max_cache_len=_CACHED_POSITIONS)
    token, length = prompt.new_ones(len(prompt), 1), _CACHED_POSITIONS

    @torch.no_grad()
    def step() -> torch.Tensor:
        nonlocal token, length
        if length == _CACHED_POSITIONS:
            cache.reset()
            model(prompt, past_key_values=cache, use_cache=True, logits_to_keep=1)
            length = prompt.shape[1]
        logits = forward(token, past_key_values=cache, use_cache=True).logits
        token, length = logits.argmax(-1), length + 1
        return logits.flatten()[-1]

    return step


def seconds_each(step: Callable[[], object], device: str, count: int = 1) -> float:
    module = torch.get_device_module(device)
    module.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    module.synchronize()
    return (time.perf_counter() - start) / count


def turn(step: Callable[[], object], device: str, count: int) -> float:
    """The same, for steps in several processes that take turns."""
    if device == "cpu":
        time.sleep(0.3)  # The last process's OpenMP threads spin for 0.2 s.
    return seconds_each(step, device, count)


def _classifiers_loss(model: Callable[..., Any], batch: Batch) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(model(batch["pixel_values"]), batch["labels"])


def _own_loss(model: Callable[..., Any], batch: Batch) -> torch.Tensor:
    loss: torch.Tensor = model(**batch).loss
    return loss


def _images(rows: int, side: int, device: str) -> Batch:
    images = torch.randn(rows, 3, side, side, device=device, dtype=DTYPES[device])
    return {"pixel_values": images, "labels": torch.randint(_CLASSES, [rows], device=device)}


def from_config(
    config: Any, device: str, sizes: tuple[int, int] | None, is_padded: bool = False
) -> Job:
    """A model of transformers. `sizes` are the rows of a batch, and their length."""
    kind = config.model_type
    is_image = kind in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    is_masked = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_image:
        config.num_labels, config.problem_type = _CLASSES, "single_label_classification"
        head = transformers.AutoModelForImageClassification
    elif config.is_encoder_decoder:
        head = transformers.AutoModelForSeq2SeqLM
        config.decoder_start_token_id = 0
    else:
        head = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    with torch.device(device):
        model = head.from_config(config, dtype=DTYPES[device]).train()
    if is_image:
        rows, side = sizes or _IMAGE_BATCHES[device]
        return Job(model, _images(rows, getattr(config, "image_size", side), device), _own_loss)
    rows, length = sizes or _TEXT_BATCHES[device]
    ids = torch.randint(8, config.vocab_size, [rows, length], device=device)
    batch = {"input_ids": ids, "labels": ids.clone()}
    if is_masked or is_padded:
        lengths = torch.randint(length // 2, length, [rows, 1], device=device)
        batch["attention_mask"] = (torch.arange(length, device=device) < lengths).long()
    return Job(model, batch, _own_loss)


def _config(kind: str, changes: dict[str, Any], device: str) -> Any:
    usual = transformers.AutoConfig.for_model(kind, **changes)
    sizes = {}
    if device == "cpu" or not changes:
        for name in _settable(usual) & set(_DEPTHS.split()):
            sizes[name] = min(getattr(usual, name), _MOST_LAYERS)
    if device == "cpu" and (ratio := getattr(usual, "hidden_size", 0) // _HOSTS_WIDTH) > 1:
        for name in _settable(usual) & {*_WIDTHS.split(), "vocab_size"}:
            if isinstance(size := getattr(usual, name), int):
                sizes[name] = max(size // ratio, 1)
        sizes |= {x: 0 for x in ("pad_token_id", "bos_token_id", "eos_token_id")}
    named = {usual.attribute_map.get(name, name): size for name, size in sizes.items()}
    return transformers.AutoConfig.for_model(kind, **changes | named, use_cache=False)


def _settable(config: Any) -> set[str]:
    return {*vars(config), *config.attribute_map}
