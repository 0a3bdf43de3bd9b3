"""Ways to run a kernel over a table of leaves: Inductor's code, `torch.compile`, or eager."""
