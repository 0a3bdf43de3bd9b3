"""Schedule-free AdamW under Hugging Face's `Trainer`, on distilgpt2 with LoRA. It adds no DP.

python examples/with_trainer.py FOLDER
"""

import argparse
from typing import Any

import peft
import transformers

import opake_compile as oc

MODEL = "distilbert/distilgpt2"


def make_trainer(folder: str, **settings: Any) -> transformers.Trainer:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    lines = tokenizer([f"{a} plus {b} makes {a + b}." for a in range(6) for b in range(6)])
    data = [{"input_ids": ids, "labels": ids} for ids in lines.input_ids]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, fan_in_fan_out=True))

    optimizer = oc.compile(oc.optimizers.schedule_free(oc.optimizers.adamw(lr=0.01)), model)

    defaults = {"max_steps": 12, "save_steps": 6, "eval_steps": 6, "eval_strategy": "steps"}
    arguments = transformers.TrainingArguments(
        folder, lr_scheduler_type="constant_with_warmup", warmup_steps=2, **defaults | settings
    )
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=data[4:],
        eval_dataset=data[:4],
        optimizers=(optimizer, None),
        callbacks=[oc.trainer_callback()],  # saves the average x, and not the working point y
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where the checkpoints go")
    make_trainer(parser.parse_args().folder).train()
