"""What several examples share: scikit-learn's 8×8 digits (from the UCI repository) and a net."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor
from torch.utils.data import TensorDataset


def load() -> tuple[TensorDataset, TensorDataset]:
    """1,437 images to train on and 360 to test on. The scaling reads nothing from the data."""
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 8 - 1, torch.tensor(labels)
    x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.2, random_state=0)
    return TensorDataset(x_train, y_train), TensorDataset(x_test, y_test)


def network(seed: int = 0) -> torch.nn.Module:
    """A 64-32-10 tanh net."""
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Tanh(), torch.nn.Linear(32, 10))


def loss(model: torch.nn.Module, params: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
    """The loss as a function of the parameters, which per-example gradients need."""
    return torch.nn.functional.cross_entropy(torch.func.functional_call(model, params, x), y)


@torch.no_grad()
def accuracy(model: torch.nn.Module, data: TensorDataset) -> float:
    """The share of images that are classed rightly."""
    x, y = data.tensors
    return float((model(x).argmax(1) == y).float().mean())
