"""Show learners a support, and print their answers to some queries."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from .command_line import SEVERAL, Parser, add_device, add_task, print_table, reporting
from .eval import flags


def build_parser() -> Parser:
    parser = Parser(prog="mlc-ask", description=__doc__)
    add = parser.add_argument
    add(
        "queries",
        nargs="*",
        metavar="QUERY",
        help="each in quotation marks (default: those of the episode that --support names)",
    )
    add(
        "--models",
        **SEVERAL,
        required=True,
        metavar="MODEL",
        help="the learners, as for mlc-score (required)",
    )
    add(
        "--support",
        metavar="FILE|PAIRS",
        help="an episode's file, a file of lines such as 'dax -> RED', or those lines themselves, "
        "parted by line breaks or semicolons (default: none, as for a fixed split)",
    )
    flags.add_architecture(parser)
    add_task(parser)
    add_device(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args = parser.parse_args(argv)
    with reporting(parser.prog):
        from mlc_lab.loading import Model, load_specs
        from mlc_lab.tasks.choosing import load_task
        from mlc_lab.tasks.episode_files import read_support

        support, own = read_support(args.support) if args.support is not None else ((), ())
        if not (own or args.queries) and args.support is None:
            args.models, args.queries = _models_and_queries(args.models)
        if not (queries := args.queries or [" ".join(words) for words in own]):
            parser.error("give a query in quotation marks, as the last argument")
        specs = load_specs(
            args.models,
            device=args.device,
            architecture=args.architecture,
            family=load_task(args.task),
        )
        answers = {spec.label: Model(spec).ask(support, queries) for spec in specs}
        rows = [
            (query, label, answer if isinstance(answer, str) else f"(no answer: {answer.reason})")
            for index, query in enumerate(queries)
            for label, given in answers.items()
            for answer in [given[index]]
        ]
        print_table(("query", "model", "answer"), rows, text_columns=3)
        if any("no_support" in row[2] for row in rows):
            print("\nGive --support, or --task with the split to learn from.")


def _models_and_queries(items: list[str]) -> tuple[list[str], list[str]]:
    """Split --models into models and queries, which start at the first item that is no model."""
    from mlc_lab.evaluation.scoring import CONTROLS
    from mlc_lab.loading import registered_models

    names = {*registered_models(), *CONTROLS}

    def is_model(item: str) -> bool:
        is_named_by_place = re.fullmatch(r"\S+[:=/.]\S+", item) or Path(item[:200]).exists()
        return item in names or bool(is_named_by_place)

    first = 1 + len([*takewhile(is_model, items[1:-1])])
    return items[:first], items[first:]


if __name__ == "__main__":
    main()
