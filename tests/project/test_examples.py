"""The examples, run as a user would. Those of the training stacks have tests of their own."""

import re

import pytest

import digits
import with_opake
from helpers import ROOT, python


def number(pattern, text):
    return float(re.search(pattern, text)[1])


def test_the_demo_learns_within_its_budget():
    out = python("examples/demo.py", "--seed", 0, PYTHONUTF8="1")
    assert 2.9 < number(r"Spent ε = ([\d.]+)", out) <= 3
    assert number(r"accuracy: ([\d.]+)%", out) > 90
    assert "Opacus's" in out and "private_noise" in out


def test_opakes_clipping_under_a_plan():
    model, optimizer = with_opake.train()
    assert 2.9 < optimizer.epsilon() <= 3 and digits.accuracy(model, digits.load()[1]) > 0.85


def test_fine_tuning_on_a_text_of_ones_own(tmp_path):
    text = "".join(f"Der Bär zählt bis {at}.\r\n\r\n" for at in range(30))
    (tmp_path / "text.txt").write_bytes(text.encode("utf-8-sig"))
    options = ["--batch", 10, "--length", 8, "--seed", 0, "--out", tmp_path / "out"]
    out = python("examples/finetune.py", "--text", tmp_path / "text.txt", *options, PYTHONUTF8="1")
    assert "30 records" in out and 2.9 < number(r"spent ε = ([\d.]+)", out) <= 3
    assert (tmp_path / "out/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_clip21_beside_clipped_sgd(tmp_path):
    out = python(ROOT / "examples/clip21.py", "--steps", 3, cwd=tmp_path)
    assert "clip21_sgd2m: x = 1.00" in out and "clipped_sgd: x = -2.50" in out
    assert (tmp_path / "clip21.png").read_bytes().startswith(b"\x89PNG")


def test_torchrun():
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
    ]
    out = python(*launch, "examples/across_ranks.py", GLOO_SOCKET_IFNAME="lo")
    assert number(r"accuracy ([\d.]+)%", out) > 80


@pytest.mark.slow
def test_the_comparison_of_corrections():
    out = python("examples/correction.py", "--seeds", 2, "--steps", 2, PYTHONUTF8="1")
    assert len(re.findall(r"accuracy \S+% ± \S+%  largest move", out)) == 4


def test_the_benchmark_runs():
    out = python("-m", "bench", "adamw", "--models", "mlp", "--seconds", 0, PYTHONUTF8="1")
    assert len(re.findall(r" ms \[.*×", out)) == 7 and "peak memory" in out
