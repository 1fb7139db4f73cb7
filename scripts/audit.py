"""Say what is new in a test set, without training anything."""

import math
from collections.abc import Sequence
from pathlib import Path

from .command_line import Parser, print_table, reporting

_COMPOUNDS_SHOWN, _RULES_SHOWN, _LONGEST_RULE = 5, 20, 100


def build_parser() -> Parser:
    parser = Parser(prog="mlc-audit", description=__doc__)
    add = parser.add_argument
    add("--task", metavar="TASK", help="a split's name, or a folder with train.* and test.*")
    add("--train", metavar="FILE", help="the training pairs, in place of --task")
    add("--test", metavar="FILE", help="the test pairs, with --train")
    add(
        "--out-dir",
        type=Path,
        metavar="DIR",
        help="the folder for the tables, grammar.txt and a figure (default: only print)",
    )
    add(
        "--split-brackets",
        action="store_true",
        help="split outputs such as owner(mill,inn) at their brackets and commas",
    )
    add(
        "--grammar",
        action="store_true",
        help="induce a grammar from logical forms too (default: only from other pairs)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    with reporting("mlc-audit"):
        from mlc_lab.experiments.audit import audit_files

        found = audit_files(
            args.train, args.test, args.out_dir, args.split_brackets, args.task, args.grammar
        )
        rows = [
            (name, "unknown" if math.isnan(value) else f"{round(value, 4):.10g}")
            for name, value in found.measures.itertuples(index=False)
        ]
        print_table(("measure", "value"), rows, text_columns=1)
        print(f"\nOf {len(found.items):,} test items. Compounds are {found.compounds_are}.")
        if commonest := found.new_compounds.most_common(_COMPOUNDS_SHOWN):
            print()
            counts = [(compound, f"{count:,}") for compound, count in commonest]
            print_table(("new compound", "test items"), counts, text_columns=1)
        if found.grammar:
            _print_grammar(found.grammar)
        if args.out_dir:
            print(f"\nThe tables, the figure and any grammar.txt are in {args.out_dir}")


def _print_grammar(text: str) -> None:
    """Print the verdict, and the commonest rules without their examples."""
    heading, *entries = text.split("\n\n")
    rules = [entry.partition("\n")[0][:_LONGEST_RULE] for entry in entries]
    print(f"\nThe induced grammar has {len(rules):,} rules. {heading.splitlines()[0][2:]}")
    print(*rules[:_RULES_SHOWN], sep="\n")


if __name__ == "__main__":
    main()
