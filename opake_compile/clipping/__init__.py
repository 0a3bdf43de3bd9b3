"""Clipping each record's gradient."""
