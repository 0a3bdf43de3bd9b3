"""Having Hugging Face's `Trainer` save the weights that a schedule-free rule publishes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import transformers


def trainer_callback() -> transformers.TrainerCallback:
    """A `TrainerCallback` that calls the optimizer's `eval()` before a save and at the end.

    `Trainer` calls `eval()` before it evaluates and `train()` before each step, but saves whatever
    the model holds.
    """
    from transformers import TrainerCallback

    class PublishedWeights(TrainerCallback):  # type: ignore[misc]
        def on_step_end(
            self, args: object, state: object, control: transformers.TrainerControl, **kwargs: Any
        ) -> None:
            if control.should_save or control.should_training_stop:
                kwargs["optimizer"].eval()

        on_epoch_end = on_step_end

        def on_train_end(
            self, args: object, state: object, control: transformers.TrainerControl, **kwargs: Any
        ) -> None:
            kwargs["optimizer"].eval()

    return PublishedWeights()
