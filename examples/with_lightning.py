"""A compiled optimizer and a scheduler under Lightning. It adds no DP."""

from typing import Any

import lightning
import torch
from torch.utils.data import DataLoader

import digits
import opake_compile as oc


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = digits.network()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = oc.optim.AdamW(self.parameters(), lr=0.02, update_rms_clip=1.0)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


if __name__ == "__main__":
    (train, test), model = digits.load(), Classifier()
    trainer = lightning.Trainer(max_epochs=10, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(train, 64, shuffle=True))
    print(f"Test accuracy: {digits.accuracy(model.net, test):.1%}")
