"""From a Python function to its graph."""
