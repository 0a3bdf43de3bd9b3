"""The `torch.optim.Optimizer` that steps a model in place."""
