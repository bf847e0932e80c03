"""`kiln.torch.compile` with Hugging Face's libraries and with Lightning, beside eager mode."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import kiln.torch  # noqa: E402
from block_models import Model  # noqa: E402
from torch_checks import traces  # noqa: E402

IDS = torch.arange(16).reshape(2, 8)
# The embedding with the mask, the layers, the last norm, and the head with the loss.
LLAMA_TRACES = 4


def llama():
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=10,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def check(run, model):
    results = []
    for x in (kiln.torch.compile(copy.deepcopy(model)), model):
        torch.manual_seed(1)
        results.append(run(x))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def gradients(model):
    ids = IDS.to(model.device)
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    return loss, [x.grad for x in model.parameters()]


def test_generate_with_a_cache(device):
    def generate(model):
        return model.generate(IDS.to(device), min_new_tokens=6, max_new_tokens=6, pad_token_id=1)

    check(generate, llama().to(device).eval())
    assert traces() <= 3 * LLAMA_TRACES, "the prompt, the first token, and any other"


def test_an_encoder_and_a_decoder(device):
    sizes = {"layers": 4, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{name}": x for name, x in sizes.items() for side in ("encoder", "decoder")}
    config = transformers.BartConfig(vocab_size=16, d_model=8, **sizes)
    check(gradients, transformers.BartForConditionalGeneration(config).to(device))
    assert traces() <= 6


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    def run(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return gradients(model)

    check(run, llama().to(device))
    assert traces() == LLAMA_TRACES + reentrant
    assert not any("attn_mask" in graph.source for graph in kiln.torch.report())


@pytest.mark.parametrize("is_first", [False, True])
def test_lora(device, is_first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model = llama().to(device)
    if is_first:
        check(lambda x: gradients(adapt(x)), model)
    else:
        check(gradients, adapt(model))
    assert traces() == LLAMA_TRACES


def test_trainer(device, tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": x, "labels": x, "unused": "text"} for x in IDS.repeat(3, 1)]

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=device == "cpu",
            per_device_train_batch_size=2,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.1,
            report_to="none",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        return loss, transformers.LlamaForCausalLM.from_pretrained(
            tmp_path / "checkpoint-3"
        ).state_dict()

    check(train, llama())
    assert traces() == LLAMA_TRACES


def test_accelerate(device):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=device == "cpu", mixed_precision="bf16")
    losses, model = [], Model()
    for x in (kiln.torch.compile(copy.deepcopy(model)), model):
        torch.manual_seed(1)
        x, optimizer = accelerator.prepare(x, torch.optim.SGD(x.parameters(), 0.1))
        for ids in IDS.to(device):
            accelerator.backward(x(ids))
            optimizer.step()
        losses.append(accelerator.unwrap_model(x, keep_fp32_wrapper=True)(ids))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    torch.testing.assert_close(*losses, atol=0, rtol=1e-2)
    assert traces() == 3


def test_lightning(device):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, ids):
            loss = self.model(ids)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(task):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(accelerator=device, devices=1, max_epochs=2, **quiet).fit(
            task, torch.utils.data.DataLoader(IDS, batch_size=None)
        )
        return task.state_dict()

    check(fit, Task())
    assert traces() == 3
