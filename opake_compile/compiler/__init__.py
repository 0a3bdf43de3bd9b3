"""From a traced graph to stages and kernels."""
