"""A whole private step of MiniLM's shapes with ghost clipping, beside Opacus's."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

import opake_compile as oc
from bench.harness import Job

TOKENS = 32


def _minilm() -> torch.nn.Module:
    import transformers

    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    return transformers.BertForSequenceClassification(config).train()


def _stepper(device: torch.device, *private: Any) -> Callable[[], None]:
    model, optimizer, criterion, loader = private

    def step() -> None:
        tokens, labels = (part.to(device) for part in next(iter(loader)))
        positions = torch.arange(TOKENS, device=device).repeat(len(tokens), 1)
        optimizer.zero_grad()
        output = model(tokens, position_ids=positions, token_type_ids=torch.zeros_like(tokens))
        criterion(output.logits, labels).backward()
        optimizer.step()

    return step


def run(job: Job) -> None:
    """The loader, both backward passes, the noise and AdamW, for batches of 16 and of 128."""
    import opacus

    warnings.filterwarnings("ignore", "Secure RNG turned off")
    for batch in (16, 128):
        # The batch is the whole data set, so both sides draw exactly this many records.
        data = TensorDataset(torch.randint(30_000, (batch, TOKENS)), torch.randint(2, (batch,)))
        model, loader = _minilm().to(job.device), DataLoader(data, batch)
        twin = copy.deepcopy(model)
        shared = {"max_grad_norm": 1.0, "noise_multiplier": 1.0, "grad_sample_mode": "ghost"}
        ours = oc.make_private(
            model, oc.optimizers.adamw(1e-5), loader, epochs=10_000, delta=1e-5, **shared
        )
        theirs = opacus.PrivacyEngine().make_private(
            module=twin,
            optimizer=torch.optim.AdamW(twin.parameters(), 1e-5),
            data_loader=loader,
            **shared,
        )
        job.race(
            {
                f"make_private, batch {batch}": _stepper(job.device, *ours),
                f"Opacus and AdamW, batch {batch}": _stepper(job.device, *theirs),
            }
        )
