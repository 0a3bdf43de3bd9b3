"""Models with their losses and made-up data, for timing whole steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset, default_collate

BATCHES = 100  # in a data set


class Task(NamedTuple):
    """`logits` and `criterion` are the loss in two parts, which Opacus needs."""

    model: nn.Module
    data: Any
    batch_size: int
    loss: Callable[[Any, Any], Tensor]
    logits: Callable[[Any, Tensor], Tensor]
    criterion: Callable[[Tensor, Tensor], Tensor]
    collate: Callable[[list[Any]], Any] = default_collate


def classify(model: Any, batch: Any) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def own_loss(model: Any, batch: Any) -> Tensor:
    return model(input_ids=batch[0], labels=batch[1]).loss


def _each(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def _each_text(logits: Tensor, labels: Tensor) -> Tensor:
    labels = F.pad(labels[:, 1:], (0, 1), value=-100)
    losses = _each(logits.flatten(0, 1), labels.flatten()).view_as(labels)
    return losses.sum(1) / (labels != -100).sum(1)


def _with_positions(model: Any, tokens: Tensor) -> Tensor:
    """Opacus needs a row of positions for each record."""
    positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
    return model(input_ids=tokens, position_ids=positions).logits


def _images(model: nn.Module, batch: int, *shape: int) -> Task:
    data = TensorDataset(
        torch.randn(BATCHES * batch, *shape), torch.randint(10, (BATCHES * batch,))
    )
    return Task(model, data, batch, classify, lambda model, x: model(x), _each)


def mlp() -> Task:
    return _images(nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)), 128, 64)


def mlp_on_a_list() -> Task:
    """A list of rows, which our loader cannot index all at once as it can a TensorDataset."""
    task = mlp()
    return task._replace(data=[task.data[at] for at in range(len(task.data))])


def tanh_cnn() -> nn.Module:
    """The Fashion-MNIST net of Tramèr and Boneh (arXiv:2011.11660)."""
    layers: list[nn.Module] = []
    for convolution in (nn.Conv2d(1, 16, 8, 2, 2), nn.Conv2d(16, 32, 4, 2)):
        layers += [convolution, nn.Tanh(), nn.MaxPool2d(2, 1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10))


def cnn() -> Task:
    return _images(tanh_cnn(), 256, 1, 28, 28)


def minilm(length: int = 32) -> Task:
    import transformers

    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    records = 16 * BATCHES
    data = TensorDataset(torch.randint(1, 30522, (records, length)), torch.randint(2, (records,)))
    model = transformers.BertForSequenceClassification(config).train()
    return Task(model, data, 16, own_loss, _with_positions, _each)


def distilgpt2() -> Task:
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(50257, (8 * BATCHES, 32))
    data = TensorDataset(tokens, tokens.clone())
    return Task(model.train(), data, 8, own_loss, _with_positions, _each_text)


def lora() -> Task:
    import peft

    task, config = (
        distilgpt2(),
        peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True),
    )
    return task._replace(model=peft.get_peft_model(task.model, config))


def _padded(rows: list[Tensor]) -> list[Tensor]:
    return [pad_sequence(rows, True, 0), pad_sequence(rows, True, -100)]


def lora_on_ragged_text() -> Task:
    """Records of 8 to 96 tokens, and a collator that pads to the longest that it is given."""
    lengths = torch.randint(8, 97, (8 * BATCHES,)).tolist()
    return lora()._replace(data=[torch.randint(50257, (n,)) for n in lengths], collate=_padded)


TASKS: dict[str, Callable[[], Task]] = {
    "mlp": mlp,
    "mlp-list": mlp_on_a_list,
    "cnn": cnn,
    "minilm": minilm,
    "distilgpt2": distilgpt2,
    "lora": lora,
    "lora-ragged": lora_on_ragged_text,
}
