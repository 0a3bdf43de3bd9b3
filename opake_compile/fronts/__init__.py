"""What users call: the decorator, the functional optimizer and the one that steps in place."""
