"""Hugging Face's Trainer, Lightning and Opake's paired mechanism, each for real."""

import functools

import lightning
import opake.optimizers
import peft
import pytest
import torch
import transformers
from opake.dpftrl.noise import blt_strategy, mf_gaussian_noise
from opake.dpsgd.clipping import clipped_grad
from opake.random import key
from torch.utils.data import DataLoader

import digits
import opake_compile as oc
from helpers import FRONTS, Functional, clone, close, differ, same


def make_trainer(folder, **settings):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    lines = tokenizer([f"{a} plus {b} makes {a + b}." for a in range(6) for b in range(6)])
    data = [{"input_ids": ids, "labels": ids} for ids in lines.input_ids]
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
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


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = digits.network()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = oc.optim.AdamW(self.parameters(), lr=0.02, update_rms_clip=1.0)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def test_trainer_evaluates_and_saves_x_and_resumes(tmp_path):
    def trainer(name):
        settings = {
            "max_steps": 8,
            "save_steps": 4,
            "eval_steps": 6,
            "per_device_train_batch_size": 2,
        }
        return make_trainer(str(tmp_path / name), use_cpu=True, disable_tqdm=True, **settings)

    def adapter(run):
        return clone(peft.get_peft_model_state_dict(run.model))

    unbroken, resumed, evaluated = trainer("unbroken"), trainer("resumed"), []
    optimizer = unbroken.optimizer

    def holds_x(model, _):
        if not model.training:
            evaluated.append(all(p.equal(s["x"]) for p, s in optimizer.state.items() if "x" in s))

    unbroken.model.register_forward_pre_hook(holds_x)
    unbroken.train()
    assert evaluated and all(evaluated)

    saved = peft.load_peft_weights(str(tmp_path / "unbroken/checkpoint-4"), "cpu")
    state = torch.load(tmp_path / "unbroken/checkpoint-4/optimizer.pt", weights_only=True)
    names = [name.replace(".default", "") for name in state["param_groups"][0]["opake_names"]]
    same(saved, {names[at]: own["x"] for at, own in state["state"].items() if "x" in own})

    resumed.train(resume_from_checkpoint=str(tmp_path / "unbroken/checkpoint-4"))
    same(adapter(resumed), adapter(unbroken))
    assert differ(saved, adapter(unbroken))


def test_lightning_resumes(tmp_path):
    train, test = digits.load()

    def fit(epochs, **more):
        model = Classifier()
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, DataLoader(train, 64), **more)
        return model, trainer

    fit(2)[1].save_checkpoint(tmp_path / "saved.ckpt")
    resumed, _ = fit(4, ckpt_path=tmp_path / "saved.ckpt", weights_only=True)
    same(dict(resumed.state_dict()), dict(fit(4)[0].state_dict()))
    assert digits.accuracy(resumed.net, test) > 0.9


def test_lightning_saves_x_with_the_hooks_of_the_manual(tmp_path):
    class ScheduleFree(Classifier):
        def configure_optimizers(self):
            return oc.compile(
                oc.optimizers.schedule_free(oc.optimizers.adam(backend="eager")), self
            )

        def on_train_batch_start(self, *_):
            self.optimizers().train()

        def on_train_epoch_end(self):
            self.optimizers().eval()

    trainer = lightning.Trainer(
        max_epochs=2, accelerator="cpu", logger=False, default_root_dir=tmp_path
    )
    trainer.fit(ScheduleFree(), DataLoader(digits.load()[0], 256))
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
    same(
        list(saved["state_dict"].values()),
        [s["x"] for s in saved["optimizer_states"][0]["state"].values()],
    )


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("front", FRONTS)
def test_opakes_paired_mechanism(front):
    model, (x, y) = digits.network(), digits.load()[0].tensors
    params = clone(dict(model.named_parameters()))
    clip, clip_state = clipped_grad(
        functools.partial(digits.loss, model),
        clipping_norm=1.0,
        normalize_by=64,
        batch_argnums=(1, 2),
        second_moment=True,
    )
    noise, noise_state = mf_gaussian_noise(
        params,
        blt_strategy(max_buffers=2),
        n_steps=8,
        noise_multiplier=1.0,
        key=key(0),
        second_moment_strategy=blt_strategy(max_buffers=2),
    )
    ours, oracle = (
        front(oc.optimizers.adamw(0.01), params),
        Functional(opake.optimizers.adamw(0.01), params),
    )
    for batch in torch.arange(512).split(64):
        grads, clip_state = clip(ours.params, x[batch].double(), y[batch], state=clip_state)
        with pytest.raises(oc.InputTypeError, match="never noised"):
            ours.step(grads)
        grads, noise_state = noise(grads, noise_state)
        assert any((square < 0).any() for square in grads.noisy_squared_grads.pytree.values())
        ours.step(grads)
        oracle.step(grads)
    close(ours.params, oracle.params)
