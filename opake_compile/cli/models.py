"""The parameter shapes of some real models, for reports and benchmarks."""

from __future__ import annotations

from collections.abc import Callable

Shapes = dict[str, tuple[int, ...]]


def gpt2(width: int = 768, layers: int = 12) -> Shapes:
    """GPT-2 small: 148 tensors, 124M elements."""
    shapes: Shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    linears = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for layer in range(layers):
        for name, (rows, columns) in linears.items():
            shapes[f"h.{layer}.{name}.weight"] = (rows * width, columns * width)
            shapes[f"h.{layer}.{name}.bias"] = (columns * width,)
        shapes |= _norm(f"h.{layer}.ln_1", width) | _norm(f"h.{layer}.ln_2", width)
    return shapes | _norm("ln_f", width)


def _norm(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def resnet50() -> Shapes:
    """ResNet-50: 161 tensors, 25.6M elements."""
    shapes: Shapes = {"conv1.weight": (64, 3, 7, 7)} | _norm("bn1", 64)
    fan_in = 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        for block in range(blocks):
            i = f"layer{stage + 1}.{block}"
            convs = [(width, fan_in, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            for number, shape in enumerate(convs, start=1):
                shapes |= {f"{i}.conv{number}.weight": shape} | _norm(f"{i}.bn{number}", shape[0])
            if block == 0:
                shapes[f"{i}.downsample.0.weight"] = (4 * width, fan_in, 1, 1)
                shapes |= _norm(f"{i}.downsample.1", 4 * width)
            fan_in = 4 * width
    return shapes | {"fc.weight": (1000, fan_in), "fc.bias": (1000,)}


def lora() -> Shapes:
    """Rank 8 on the 7 projections of 30 layers of width 576: 420 tensors, 2.4M elements."""
    projections = {
        "q": (576, 576),
        "k": (576, 192),
        "v": (576, 192),
        "o": (576, 576),
        "gate": (576, 1536),
        "up": (576, 1536),
        "down": (1536, 576),
    }
    return {
        f"layers.{layer}.{name}_proj.lora_{factor}": shape
        for layer in range(30)
        for name, (fan_in, fan_out) in projections.items()
        for factor, shape in (("A", (8, fan_in)), ("B", (fan_out, 8)))
    }


MODELS: dict[str, Callable[[], Shapes]] = {
    "mlp": lambda: {"0.weight": (32, 64), "0.bias": (32,), "2.weight": (10, 32), "2.bias": (10,)},
    "gpt2": gpt2,
    "resnet50": resnet50,
    "lora": lora,
    "gpt-1b": lambda: gpt2(width=2048, layers=18),
}
