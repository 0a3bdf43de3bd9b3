"""Train a CNN on 8×8 digits under Lightning, privately.

Started again on the same folder, it goes on from the last checkpoint.
"""

import argparse
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import digits
import opake_compile as oc
from opake_compile.lightning import Private


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        features = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 3), nn.Tanh(), nn.AvgPool2d(2)
        self.net = nn.Sequential(*features, nn.Flatten(), nn.Linear(144, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = oc.optim.AdamW(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def fit(folder: Path, *callbacks: lightning.Callback) -> tuple[Classifier, Private]:
    torch.manual_seed(0)
    (train, test), model = digits.load(), Classifier()
    private = Private(max_grad_norm=1.0, epsilon=3.0, delta=1e-5)
    saver = ModelCheckpoint(folder, every_n_train_steps=10, save_last=True)
    trainer = lightning.Trainer(
        max_epochs=15,
        accumulate_grad_batches=2,
        callbacks=[private, saver, *callbacks],
        default_root_dir=folder,
        log_every_n_steps=10,
    )
    last = folder / "last.ckpt"
    resume = {"ckpt_path": last, "weights_only": True} if last.exists() else {}
    trainer.fit(model, DataLoader(train, 64), DataLoader(test, 360), **resume)
    return model, private


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints and the logs")
    model, private = fit(parser.parse_args().folder)
    print(private.statement())
    print(f"Test accuracy: {digits.accuracy(model.net, digits.load()[1]):.1%}")
