"""Stacks that build the optimizer from its class. Each has to give what torch's class gives."""

import copy
import pickle
import pkgutil
import sys

import lightning
import omegaconf
import skorch
import torch
import transformers
from lightning.pytorch.cli import LightningCLI
from torch.distributed.optim import ZeroRedundancyOptimizer

import opake_compile as oc
from helpers import EAGER, close, fit, mlp, tensors, through_disk

DATA = tensors(0, {"x": (32, 6), "y": (32, 3)})
ROWS = [{"x": x, "labels": y} for x, y in zip(DATA["x"], DATA["y"], strict=True)]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, labels):
        return {"loss": (self.net(x) - labels).square().mean()}

    def training_step(self, batch):
        return self(**batch)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(ROWS, 8)


class Lion(oc.optimizer_class(oc.optimizers.lion)):
    pass


def test_trainer_builds_the_class_and_resumes_from_torchs_run(tmp_path):
    def run(kind, checkpoint=None, **options):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=6, save_steps=3, weight_decay=0.1, use_cpu=True, disable_tqdm=True
        )
        settings = {"lr": 0.05, "amsgrad": True} | options
        trainer = transformers.Trainer(
            Regression(), arguments, train_dataset=ROWS, optimizer_cls_and_kwargs=(kind, settings)
        )
        trainer.train(checkpoint)
        assert type(trainer.optimizer.optimizer) is kind
        return trainer.model.state_dict()

    expected = run(torch.optim.AdamW)
    close(run(oc.optim.AdamW, str(tmp_path / "checkpoint-3"), **EAGER), expected)
    close(run(oc.optim.AdamW, **EAGER), expected)


def test_lightnings_command_line(monkeypatch):
    def run(kind, *settings):
        monkeypatch.setattr(sys, "argv", ["fit"])
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        words = [f"--optimizer.{word}" for word in ("lr=0.05", "betas=[0.8,0.9]", *settings)]
        return LightningCLI(
            Regression,
            args=["fit", f"--optimizer={kind}", *words],
            trainer_defaults={"max_epochs": 1, "accelerator": "cpu", **quiet},
            save_config_callback=None,
            seed_everything_default=False,
        )

    ours = run("opake_compile.optim.AdamW", "backend=eager", "update_rms_clip=100.0")
    assert ours.trainer.optimizers[0].defaults["update_rms_clip"] == 100.0
    close(ours.model.state_dict(), run("torch.optim.AdamW").model.state_dict())
    assert type(run(f"{__name__}.Lion", "backend=eager").trainer.optimizers[0]) is Lion


def test_skorch_sets_parameters_and_pickles():
    def run(kind, **options):
        net = skorch.NeuralNetRegressor(
            mlp(), optimizer=kind, lr=0.05, max_epochs=2, train_split=None, verbose=0, **options
        )
        net.fit(DATA["x"], DATA["y"]).set_params(lr=0.01, optimizer__weight_decay=0.2)
        net.partial_fit(DATA["x"], DATA["y"])
        return pickle.loads(pickle.dumps(net)).module_.state_dict()

    close(run(oc.optim.RMSprop, optimizer__backend="eager"), run(torch.optim.RMSprop))


def test_a_class_and_its_settings_from_a_yaml_file():
    """As Hydra instantiates: by import path, by keyword, and with OmegaConf's containers."""

    def run(target):
        model = mlp()
        config = omegaconf.OmegaConf.create("{lr: 5e-2, betas: [0.8, 0.9], weight_decay: 0}")
        more = EAGER if target.startswith("opake") else {}
        optimizer = pkgutil.resolve_name(target)(params=model.parameters(), **config, **more)
        return fit(model, optimizer, 3)

    close(run("opake_compile.optim.Adam"), run("torch.optim.Adam"))


def zero_redundancy():
    model, twin = mlp(), mlp()
    settings = {"lr": 0.05, "amsgrad": True}
    ours = ZeroRedundancyOptimizer(model.parameters(), oc.optim.AdamW, **settings, **EAGER)
    fit(model, ours, 3, torch.optim.lr_scheduler.ExponentialLR(ours, 0.5).step)
    ours.consolidate_state_dict()
    shared = [through_disk(ours.state_dict()) if torch.distributed.get_rank() == 0 else None]
    torch.distributed.broadcast_object_list(shared)
    model, (saved,) = copy.deepcopy(model), shared
    ours = ZeroRedundancyOptimizer(model.parameters(), oc.optim.AdamW, **EAGER)
    ours.load_state_dict(saved)
    theirs = torch.optim.AdamW(twin.parameters(), **settings)
    fit(twin, theirs, 3, torch.optim.lr_scheduler.ExponentialLR(theirs, 0.5).step)
    close(fit(model, ours, range(3, 6)), fit(twin, theirs, range(3, 6)))


def test_zero_redundancy_steps_and_resumes(ranks):
    ranks(2, zero_redundancy)
