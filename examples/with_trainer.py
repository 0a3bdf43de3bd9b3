"""Fine-tune distilgpt2 with LoRA under Hugging Face's `Trainer`, privately.

Each paragraph of Python's reference manual is one record. Started again on the same folder, it goes
on from the last checkpoint.
"""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import transformers
from transformers.trainer_utils import get_last_checkpoint

from opake_compile.transformers import PrivateTrainer

MODEL = "distilbert/distilgpt2"
SETTINGS = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": 16,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1.5e-2,
    "logging_steps": 10,
    "save_steps": 10,
    "eval_strategy": "epoch",
    "eval_on_start": True,
}


def make_trainer(folder: str, private: bool = True, **settings: Any) -> transformers.Trainer:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    parts = (part.split() for part in re.split(r"\n\s*\n", "\n\n".join(topics.values())))
    texts = sorted({" ".join(words) for words in parts if len(words) > 7})
    data = [tokenizer(text, max_length=32, truncation=True) for text in texts]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    common = {
        "model": peft.get_peft_model(model, peft.LoraConfig(r=8, fan_in_fan_out=True)),
        "args": transformers.TrainingArguments(folder, **SETTINGS | settings),
        "train_dataset": [row for i, row in enumerate(data) if i % 32],
        "eval_dataset": data[::32],  # it counts as public
        "data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    }
    if not private:
        return transformers.Trainer(**common)
    return PrivateTrainer(**common, privacy={"max_grad_norm": 1.0, "epsilon": 3.0, "delta": 1e-5})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints, the adapter and its card")
    parser.add_argument("--no-privacy", action="store_true")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    trainer = make_trainer(str(args.folder), not args.no_privacy)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.folder))
    trainer.save_model()
    print(f"The adapter and its model card are in {args.folder}.")
