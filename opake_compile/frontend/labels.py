"""Several rules in one functional optimizer, each for the leaves that bear its label."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opake_compile.errors import ConfigurationError, InputTypeError
from opake_compile.frontend.functional import Labelling, Transformation
from opake_compile.frontend.rule import merged_options
from opake_compile.frontend.trees import Tree, listing, mismatch
from opake_compile.tracing.config import config_of
from opake_compile.tracing.options import Options


def by_label(rules: Mapping[str, Transformation], labels: object) -> Transformation:
    """An optimizer that steps each leaf with the rule of its label.

    A privacy plan spans all the leaves, and so do global sums that mean the same in each rule. An
    option that holds for a whole optimizer may be given to any one of the rules. `oc.compile` makes
    a parameter group of each label.

    Args:
        rules: For each label, a rule that was called.
        labels: A tree like the parameters, with a label in the place of each.
    """
    if not isinstance(rules, Mapping) or not rules or None in map(config_of, rules.values()):
        raise InputTypeError(
            "by_label takes a dict from labels to rules that were called, such as "
            f"{{'matrix': muon(), 'rest': adamw()}}; got {rules!r:.60}."
        )
    tree, rules = Tree(labels), dict(rules)
    if tree.paths == [()] and labels not in list(rules):
        raise InputTypeError(
            "labels must be a tree like the parameters, such as {name: label_of(p) for name, p in "
            f"model.named_parameters()}}; got {labels!r:.60}."
        )
    by_name = dict(zip(tree.names, tree.flatten(labels, "labels"), strict=True))
    for name, label in by_name.items():
        if label not in list(rules):
            raise ConfigurationError(
                f"{name!r} has the label {label!r}, which has no rule. The rules' labels are "
                f"{listing(rules)}."
            )

    def group_of(names: Sequence[str], trained: Sequence[bool]) -> list[int]:
        missing = [
            n for n, wanted in zip(names, trained, strict=True) if wanted and n not in by_name
        ]
        if extra := sorted(by_name.keys() - set(names)) or missing:
            unknown = [name for name in extra if name not in missing]
            advice = (
                "Give each trained parameter a label, under the parameter's own name, also one "
                "that is frozen at first."
            )
            raise mismatch("labels", missing, unknown, advice)
        return [list(rules).index(by_name[name]) if name in by_name else 0 for name in names]

    options = merged_options(Options(), rules).changed(passes=())
    main = replace(next(iter(rules.values())).config, options=options)
    remake = functools.partial(by_label, rules, labels)
    return Transformation(main, remake, Labelling(list(rules.values()), group_of))
