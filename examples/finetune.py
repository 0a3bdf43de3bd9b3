"""DP-fine-tune distilgpt2, and report where the time of a step goes.

Each paragraph of the text is one record. The default text is Python's own reference manual.
"""

import argparse
import collections
import contextlib
import secrets
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import opake.optimizers
import peft
import torch
import torchopt
import transformers
from opake.dpsgd.clipping import clipped_grad
from opake.dpsgd.noise import gaussian_noise
from opake.dpsgd.sampling import PoissonSampler
from opake.random import fold_in, key
from torch import Tensor
from tqdm import tqdm

import budget
import opake_compile as oc

MODEL, DELTA = "distilbert/distilgpt2", 1e-5
SECONDS: dict[str, list[float]] = collections.defaultdict(list)


@contextlib.contextmanager
def timing(part: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    SECONDS[part].append(time.perf_counter() - start)


def records(text: str, length: int) -> tuple[Tensor, Tensor]:
    """Each paragraph's tokens, and the same with padding masked out of the loss."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    paragraphs = [" ".join(part.split()) for part in text.split("\n\n") if len(part.split()) > 1]
    if len(paragraphs) < 2:
        raise SystemExit("The text needs several paragraphs, with a blank line between them.")
    batch = tokenizer(
        paragraphs, max_length=length, truncation=True, padding="max_length", return_tensors="pt"
    )
    return batch.input_ids, batch.input_ids.masked_fill(batch.attention_mask == 0, -100)


def main(args: argparse.Namespace) -> None:
    text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())
    tokens, labels = records(text, args.length)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager")
    if not args.full:
        config = peft.LoraConfig(
            r=8, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True
        )
        model = peft.get_peft_model(model, config)
    params = {k: p.detach() for k, p in model.eval().named_parameters() if p.requires_grad}

    def loss(params: dict[str, Tensor], tokens: Tensor, labels: Tensor) -> Tensor:
        logits = torch.func.functional_call(model, params, tokens[None]).logits[0]
        return torch.nn.functional.cross_entropy(logits[:-1], labels[1:])

    rate = min(1.0, args.batch / len(tokens))
    multiplier = budget.noise_multiplier(args.epsilon, DELTA, rate, args.steps)
    clip, clip_state = clipped_grad(
        loss, clipping_norm=1.0, normalize_by=args.batch, batch_argnums=(1, 2), microbatch_size=4
    )
    noise, noise_state = gaussian_noise(noise_multiplier=multiplier, key=fold_in(key(args.seed), 0))
    batches = PoissonSampler(tokens, rate, args.steps, key=fold_in(key(args.seed), 1))

    lr = args.lr or (1e-4 if args.full else 1e-3)
    optimizer = oc.compile(
        oc.optimizers.adamw(lr, noise_bias_correction=True, relative_floor=1.0), params
    )
    # Opake's optimizer steps a copy with the same gradients, only to be timed.
    peer = opake.optimizers.adamw(lr, noise_bias_correction=True)
    copy = {name: param.clone() for name, param in params.items()}
    peer_state = peer.init(copy)

    for batch in tqdm(batches, "Training", args.steps):
        with timing("clipping"):
            grads, clip_state = clip(params, tokens[batch], labels[batch], state=clip_state)
        with timing("noise"):
            grads, noise_state = noise(grads, noise_state)
        with timing("ours"):
            optimizer.step(grads=grads)
        with timing("Opake's"):
            updates, peer_state = peer.update(grads, peer_state, params=copy, inplace=False)
            torchopt.apply_updates(copy, updates)

    epsilon = budget.spent(multiplier, DELTA, rate, args.steps)
    print(f"{len(tokens):,} records; ε = {epsilon:.2f} at δ = {DELTA:g}. A median step:")
    median = {part: statistics.median(seconds) for part, seconds in SECONDS.items()}
    for whose in ("Opake's", "ours"):
        parts = {
            "clipping": median["clipping"],
            "noise": median["noise"],
            "optimizer": median[whose],
        }
        total = sum(parts.values())
        shares = ", ".join(f"{part} {seconds / total:.1%}" for part, seconds in parts.items())
        print(f"  with {whose + ':':<9}{total * 1e3:7.0f} ms  ({shares})")
    if args.out:
        model.save_pretrained(args.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file, with blank lines between records")
    parser.add_argument("--full", action="store_true", help="train every weight, and not LoRA")
    parser.add_argument("--out", type=Path, help="a folder for the trained weights")
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8, help="expected records in a step")
    parser.add_argument("--length", type=int, default=32, help="tokens kept of each record")
    parser.add_argument("--lr", type=float)
    parser.add_argument(
        "--seed", type=int, default=secrets.randbits(63), help="a known seed is not private"
    )
    main(parser.parse_args())
