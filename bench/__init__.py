"""Benchmarks. Each figure is a ratio to a peer that ran interleaved in the same process."""
