"""The decorator, the functional optimizer, and what both kinds of optimizer do for a step."""
