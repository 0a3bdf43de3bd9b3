"""What per-record clipping needs of Dynamo, `make_fx`, `vmap` and the dispatcher."""
