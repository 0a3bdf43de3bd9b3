"""Running programs over buckets of leaves."""
