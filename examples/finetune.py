"""Fine-tune distilgpt2 privately.

Each paragraph of the text is one record. The default text is Python's own reference manual.
"""

import argparse
import re
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from torch.utils.data import DataLoader
from tqdm import tqdm

import opake_compile as oc

MODEL, DELTA = "distilbert/distilgpt2", 1e-5
PUBLIC = "A function is defined by the def statement, and its body is executed when it is called."


def loss(model: Any, batch: Any) -> torch.Tensor:
    return model(**batch).loss


def main(args: argparse.Namespace) -> None:
    text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())
    parts = (part.split() for part in re.split(r"\n\s*\n", text))
    paragraphs = [" ".join(words) for words in parts if len(words) > 1]
    if len(paragraphs) < 2:
        raise SystemExit("The text needs several paragraphs, with a blank line between them.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    data = [tokenizer(each, max_length=args.length, truncation=True) for each in paragraphs]
    # It is given one record at a time. Padding to a multiple lets records run together.
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, False, pad_to_multiple_of=16)

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False).to(device)
    if not args.full:
        layers = ["c_attn", "c_proj", "c_fc"]
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=8, target_modules=layers, fan_in_fan_out=True)
        )

    @torch.no_grad()
    def public_loss() -> float:
        return float(loss(model.eval(), collator([tokenizer(PUBLIC)]).to(device)))

    before = public_loss()
    model, optimizer, loader = oc.make_private(
        model.train(),
        oc.optimizers.adamw(args.lr or (1e-4 if args.full else 1e-3)),
        DataLoader(data, min(args.batch, len(data)), collate_fn=collator),
        loss=loss,
        max_grad_norm=1.0,
        epochs=args.epochs,
        epsilon=args.epsilon,
        delta=DELTA,
        noise=oc.privacy.banded(args.bands),
        key=args.seed,
    )
    print(optimizer.plan)

    start = time.perf_counter()
    for epoch in range(args.epochs):
        for batch in tqdm(loader, f"Epoch {epoch + 1}"):
            optimizer.step(batch)

    seconds, epsilon = time.perf_counter() - start, optimizer.epsilon()
    print(f"{len(data):,} records in {seconds:.0f} s; spent ε = {epsilon:.2f} at δ = {DELTA:g}")
    print(f"The loss on a public sentence went from {before:.2f} to {public_loss():.2f}.")
    if args.out:
        model.save_pretrained(args.out)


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
