"""Fine-tune distilgpt2 privately.

Each paragraph of the text is one record. The default text is Python's own reference manual.
"""

import argparse
import functools
import time
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import opake_compile as oc

MODEL, DELTA = "distilbert/distilgpt2", 1e-5


def records(text: str, length: int) -> TensorDataset:
    """Each paragraph's tokens, and the same with padding masked out of the loss."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    paragraphs = [" ".join(part.split()) for part in text.split("\n\n") if len(part.split()) > 1]
    if len(paragraphs) < 2:
        raise SystemExit("The text needs several paragraphs, with a blank line between them.")
    batch = tokenizer(
        paragraphs, max_length=length, truncation=True, padding="max_length", return_tensors="pt"
    )
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return TensorDataset(batch.input_ids, labels)


def record_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each record's mean over its own tokens. A mean over the batch's tokens is not private."""
    logits, labels = logits[:, :-1].transpose(1, 2), labels[:, 1:]
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return losses.sum(1) / (labels != -100).sum(1).clamp(min=1)


def main(args: argparse.Namespace) -> None:
    text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())
    data = records(text, args.length)
    network = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    if not args.full:
        config = peft.LoraConfig(
            r=8, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True
        )
        network = peft.get_peft_model(network, config)

    make_private = functools.partial(
        oc.make_private,
        network.train(),
        oc.optimizers.adamw(args.lr or (1e-4 if args.full else 1e-3)),
        DataLoader(data, min(args.batch, len(data))),
        max_grad_norm=1.0,
        epochs=args.epochs,
        epsilon=args.epsilon,
        delta=DELTA,
        noise=oc.privacy.banded(args.bands),
        key=args.seed,
    )
    if args.full:  # ghost clipping cannot bound GPT-2's tied embedding
        model, optimizer, loader = make_private()
        criterion = lambda logits, labels: record_losses(logits, labels).mean()  # noqa: E731
    else:
        model, optimizer, criterion, loader = make_private(
            grad_sample_mode="ghost", criterion=record_losses
        )
    print(optimizer.plan)

    start = time.perf_counter()
    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=2 if args.full else 16, optimizer=optimizer
    ) as parts:
        for epoch in range(args.epochs):
            for tokens, labels in tqdm(parts, f"Epoch {epoch + 1}"):
                positions = torch.arange(tokens.shape[1]).expand_as(tokens)  # a row for each record
                optimizer.zero_grad()
                criterion(model(tokens, position_ids=positions).logits, labels).backward()
                optimizer.step()

    seconds, epsilon = time.perf_counter() - start, optimizer.epsilon()
    print(f"{len(data):,} records in {seconds:.0f} s; spent ε = {epsilon:.2f} at δ = {DELTA:g}")
    if args.out:
        network.save_pretrained(args.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file, with blank lines between records")
    parser.add_argument("--full", action="store_true", help="train every weight, and not LoRA")
    parser.add_argument("--out", type=Path, help="a folder for the trained weights")
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch", type=int, default=32, help="expected records in a step")
    parser.add_argument("--bands", type=int, default=1, help="of the noise; 1 is independent")
    parser.add_argument("--length", type=int, default=32, help="tokens kept of each record")
    parser.add_argument("--lr", type=float)
    parser.add_argument("--seed", type=int, help="replay a run, which is then not private")
    main(parser.parse_args())
