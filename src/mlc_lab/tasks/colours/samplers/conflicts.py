"""Constraints that no grammar can meet, found by arithmetic and before anything is drawn."""

from collections.abc import Mapping
from itertools import product

from mlc_lab.base.errors import UserError
from mlc_lab.core.examples import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.tasks.colours.datasets_grammar import PARSE_COUNTS, Parameters, describe_range, within


def check_vocabulary(parameters: Parameters, vocabulary: Vocabulary) -> None:
    if parameters.nprims + parameters.nrules > len(vocabulary.words):
        raise UserError(
            f"nprims {parameters.nprims} and nrules {parameters.nrules} need more than the "
            f"vocabulary's {len(vocabulary.words)} words. Lower one of them."
        )
    if parameters.nprims > len(vocabulary.colours):
        raise UserError(
            f"nprims {parameters.nprims} needs more than the vocabulary's "
            f"{len(vocabulary.colours)} colours. Lower it."
        )


def check_constraints(parameters: Parameters, *, any_rule_shapes: bool = False) -> None:
    """Raise if no pair can meet the constraints, naming just those that are in conflict.

    >>> check_constraints(Parameters(maxlen_input=2, func_count=3))
    Traceback (most recent call last):
    mlc_lab.base.errors.UserError: No pair can have maxlen_input 2 and func_count 3. Widen one.
    """
    limits = _limits(parameters)
    if any_rule_shapes:
        limits = {key: limits[key] for key in limits.keys() & _HOLD_FOR_ANY_RULES}
    if _can_be_met(limits):
        return
    for key in list(limits):
        others = {name: values for name, values in limits.items() if name != key}
        if not _can_be_met(others):
            limits = others
    named = [
        f"{key} {_describe(key, limits[key], parameters)}"
        for key in _limits(parameters)
        if key in limits
    ]
    raise UserError(f"No pair can have {' and '.join(named)}. Widen one.")


_HOLD_FOR_ANY_RULES = {
    *("maxlen_input", "func_count", "concat_count", "min_nesting", "max_nesting"),
    *("distinct_func_count", "distinct_unary_count", "distinct_binary_count"),
}


def _limits(p: Parameters) -> dict[str, range]:
    """Each constraint as the values that it allows. Where two would do, the first is dropped."""
    unary = p.unary_rule_counts
    return {
        "maxlen_output": range(p.output_lengths.stop),
        "minlen_output": range(p.output_lengths.start, MAX_OUTPUT_TOKENS + 1),
        "maxlen_input": range(p.input_lengths.stop),
        "minlen_input": range(p.input_lengths.start, MAX_INPUT_TOKENS + 1),
        "minlen_rules": range(p.minlen_rules, MAX_OUTPUT_TOKENS),
        "maxlen_rules": range(p.maxlen_rules + 1),
        "n_unary_rules": range(unary[-1] + 1),
        "n_binary_rules": range(p.nrules - unary[0] + 1),
        "nrules": range(p.nrules + 1),
        **{name: within(count) for name in PARSE_COUNTS if (count := getattr(p, name))},
        "min_nesting": range(p.nestings.start, MAX_INPUT_TOKENS + 1),
        "max_nesting": range(p.nestings.stop),
    }


def _describe(key: str, values: range, parameters: Parameters) -> str:
    if key in PARSE_COUNTS:
        return describe_range(within(getattr(parameters, key)))
    return str(values[0] if key.startswith("min") else values[-1])


def _can_be_met(limits: Mapping[str, range]) -> bool:
    """Whether some numbers of unary rules, binary rules and concatenations could make a pair."""

    def allowed(*keys: str) -> range:
        given = [limits[key] for key in keys if key in limits] or [range(MAX_OUTPUT_TOKENS + 1)]
        return range(max(r.start for r in given), min(r.stop for r in given))

    inputs = allowed("minlen_input", "maxlen_input")
    outputs = allowed("minlen_output", "maxlen_output")
    slots, nestings = allowed("minlen_rules", "maxlen_rules"), allowed("min_nesting", "max_nesting")
    applications, concatenations = allowed("func_count"), allowed("concat_count")
    distinct = allowed("distinct_func_count", "nrules")
    unary_kinds = allowed("distinct_unary_count", "n_unary_rules")
    binary_kinds = allowed("distinct_binary_count", "n_binary_rules")
    longest = min(inputs.stop - 1, MAX_INPUT_TOKENS)
    for unary, binary in product(range(longest), range((longest + 1) // 2)):
        total, tokens = unary + binary, 1 + unary + 2 * binary
        if total not in applications or not _overlap(range(min(1, total), total + 1), nestings):
            continue
        one = _overlap(range(min(1, unary), unary + 1), unary_kinds)
        two = _overlap(range(min(1, binary), binary + 1), binary_kinds)
        if not (one and two and _overlap(range(one[0] + two[0], one[-1] + two[-1] + 1), distinct)):
            continue
        colours = 1 + unary * max(0, slots.start - 1) + binary * max(1, slots.start - 1)
        room = range(inputs.start - tokens, min(longest + 1 - tokens, outputs.stop - colours))
        joins = _overlap(room, concatenations)
        if joins and (1 + binary + joins[-1]) * slots[-1] ** min(total, 12) >= outputs.start:
            return True
    return False


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
