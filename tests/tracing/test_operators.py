"""Each of torch's operations gives plain torch's numbers in a rule, or a `RuleError`.

A seeded part runs here. `make sweep` runs them all, with more samples, and compiles them all.
"""

import os
import random

import pytest

from operators import CHUNKED, SMALL, cases_of, database, sweep

EVERYTHING = os.environ.get("SWEEP") == "all"
PARTS = 32
BATCH = 12


def cases(part, parts, most):
    names = sorted(database())
    random.Random(0).shuffle(names)
    return [case for name in names[part::parts] for case in cases_of(name, most)]


def eagerly(cases):
    matched, faults = sweep([[case] for case in cases], "eager")
    assert not faults
    assert len(matched) > len(cases) / 2, "most operations must be taken, and not refused"
    return matched


def compiled(cases):
    """One operation can keep a whole batch from being cut in chunks, or from having open sizes."""
    alone = 1 if EVERYTHING else BATCH
    for whole, lines_up, size in [(True, True, BATCH), (True, False, alone), (False, False, BATCH)]:
        alike = [case for case in cases if (case.whole, case.lines_up) == (whole, lines_up)]
        batches = [alike[at : at + size] for at in range(0, len(alike), size)]
        matched, faults = sweep(batches, "inductor", CHUNKED if lines_up else SMALL)
        assert not faults
        assert len(matched) == len(alike)


def test_a_seeded_part():
    """One test, since each process that loads the database pays seconds for it."""
    matched = eagerly(cases(0, 3, most=1))
    compiled(random.Random(0).sample(matched, 6))


@pytest.mark.skipif(not EVERYTHING, reason="make sweep runs it")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("part", range(PARTS) if EVERYTHING else [0])
def test_every_operation(part):
    compiled(eagerly(cases(part, PARTS, most=2)))
