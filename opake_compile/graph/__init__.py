"""The graph vocabulary that the tracer, the passes and the compiler share."""
