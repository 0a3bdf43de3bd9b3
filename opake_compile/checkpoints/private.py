"""What a checkpoint of a private run holds beyond format 1, in either layout."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from opake_compile.checkpoints import values
from opake_compile.errors import CheckpointError
from opake_compile.frontend.private import Run, zeros
from opake_compile.frontend.state import State, tree_of
from opake_compile.privacy.ledger import Entries, Ledger

PRIVACY, SECRET = "opake_privacy", "opake_secret"
_NOTICE = "This checkpoint can undo recent noise. Keep it as secret as the training data."


def notice(ledger: Ledger | None) -> str | None:
    """What the checkpoint has to say of itself."""
    return _NOTICE if ledger is not None and ledger.plan.noise.form.correlated else None


def group_keys(ledger: Ledger | None) -> dict[str, str]:
    """What the live groups hold, since a distributed checkpoint loads only the keys that they have.

    The run itself is put in when it is saved, so that printing an optimizer shows no key.
    """
    keys = {PRIVACY: ledger and "in state_dict()", SECRET: notice(ledger)}
    return {key: value for key, value in keys.items() if isinstance(value, str)}


def read(ledger: Ledger | None, saved: object, step: object) -> Entries | None:
    """The run that a checkpoint at `step` goes on with, if the optimizer may take it."""
    if ledger is None and saved is None:
        return None
    if ledger is None:
        raise CheckpointError(
            "The checkpoint is of a private run, and this optimizer has no plan. Give the rule the "
            "same privacy=, or load only the model's weights."
        )
    if saved is None:
        raise CheckpointError(
            "The checkpoint has no privacy state, so what its run has spent is unknown. Load one "
            "that was saved with this plan, or only the model's weights, for a new run."
        )
    return ledger.read(saved, values.count("The optimizer's step", step))


def with_history_of(run: Run | None, state: State) -> State:
    """A template with places for the past noise of a saved run, whose `auto` chose otherwise."""
    if run is None or state.privacy is None:
        return state
    ours, theirs = state.privacy.ledger.form.history, run.ledger.form.history
    if ours == theirs:
        return state
    tree, leaves = tree_of(state), {leaf.name: leaf for leaf in run.leaves if leaf}
    slots = {name: slot for name, slot in state.slots.items() if name not in ours}
    for name in theirs:
        slots[name] = tree.unflatten([(leaf := leaves.get(n)) and zeros(leaf) for n in tree.names])
    return dataclasses.replace(state, slots=slots)


def check_history(
    ledger: Ledger, prefix: str, leaves: list[str], found: Mapping[str, object]
) -> None:
    """Raise unless a flat checkpoint has the past noise of each leaf that has taken a step."""
    for leaf in leaves:
        paths = [f"{prefix}state/{name}/{leaf}" for name in ledger.plan.noise.form.history]
        missing = [path for path in paths if path not in found]
        if missing and found.get(f"{prefix}steps/{leaf}"):
            raise CheckpointError(
                f"The checkpoint lacks {missing[0]!r}, without which the run's ε would not hold."
            )
