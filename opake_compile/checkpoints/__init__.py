"""Saving and loading state: our two layouts, and reading those of Opake and `torch.optim`."""
