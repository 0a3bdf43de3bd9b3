"""A step of `PrivateTrainer` over one of `Trainer`, on the LoRA of examples/with_trainer.py."""

from __future__ import annotations

import runpy
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.harness import Job

_EXAMPLE = Path(__file__).parents[1] / "examples/with_trainer.py"
_WARM, _TIMED, _ROUNDS = 3, 12, 2


def _seconds_a_step(job: Job, is_private: bool) -> float:
    import transformers

    make_trainer = runpy.run_path(str(_EXAMPLE))["make_trainer"]
    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if job.device.type == "cuda":
                job.timed(lambda: None)
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"eval_strategy": "no", "save_strategy": "no", "logging_strategy": "no"}
        length = {"max_steps": _WARM + _TIMED, "use_cpu": job.device.type == "cpu"}
        trainer = make_trainer(folder, is_private, disable_tqdm=True, **quiet, **length)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Clock())
        trainer.train()
    return (times[-1] - times[_WARM - 1]) / _TIMED


def run(job: Job) -> None:
    """Each in turn, with the same expected batch."""
    rounds = [[_seconds_a_step(job, private) for private in (False, True)] for _ in range(_ROUNDS)]
    plain, private = map(statistics.mean, zip(*rounds, strict=True))
    job.report("Trainer", f"{plain * 1e3:9.0f} ms", ms=plain * 1e3)
    text = f"{private * 1e3:9.0f} ms  ×{private / plain:.2f}"
    job.report("PrivateTrainer", text, ms=private * 1e3, ratio=private / plain)
