"""Per-record clipping, and `make_private`, which joins it to a plan."""
