"""`oc.make_private`: Opacus's per-example clipping, held to its bound, before the private step."""
