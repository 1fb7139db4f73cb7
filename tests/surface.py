"""The commands' flags and the public Python names.

Run it to rewrite them in docs/reference/, or with a file's name to record them for a release.
"""

import argparse
import inspect
import json
import re
import sys
from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from mlc_lab.scripts.command_line import Parser

REFERENCE = Path(__file__).parents[1] / "docs/reference"
MARK = "<!-- `uv run python tests/surface.py` writes the rest of this page. -->"
SCRIPTS = (
    "eval.score eval.battery eval.sweep eval.report eval.inspect eval.benchmark_analysis "
    "eval.battery_accuracy generate train study ask audit export"
)
MODULES = (
    "mlc_lab mlc_lab.experiments mlc_lab.mechanism mlc_lab.models mlc_lab.studies.support "
    "mlc_lab.training.objectives mlc_lab.language"
)
METHODS = {
    "Learner": "answer",
    "Episode": "from_pairs",
    "Result": "table episodes caveats plot",
    "Objective": "prepare loss weight measures state_dict load_state_dict",
    "Inspector": "load untrained read answer steps",
    "Architecture": (
        "make_batch make_shared_batch encode next_token_logits continue_decoding sites "
        "make_training_batch losses decode explain as_inspected"
    ),
}
UNCALLED = {"Learner", "IncompleteError", "UserError", "Words", "HookPoint", "Objective"}


def parser_of(script):
    with patch.object(Parser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse:
        with suppress(SystemExit):
            import_module(f"mlc_lab.scripts.{script}").main([])
        return parse.call_args.args[0]


def parsers():
    for parser in map(parser_of, SCRIPTS.split()):
        groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
        yield from groups[0].choices.values() if groups else [parser]


def flags():
    """For each command, the help of each flag."""
    return {
        parser.prog: {
            ", ".join(action.option_strings) or action.dest: (
                parser._get_formatter()._expand_help(action) if action.help else ""
            )
            for action in parser._actions
            if action.dest != "help" and action.help != argparse.SUPPRESS
        }
        for parser in parsers()
    }


def arguments_of(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature([p for p in bare if p.name != "self"]))[1:-1]


def names():
    """For each module, the arguments of each name, or None."""
    found = defaultdict(dict)
    for module in map(import_module, MODULES.split()):
        for name in module.__all__:
            value = getattr(module, name)
            found[module.__name__][name] = None if name in UNCALLED else arguments_of(value)
            for method in METHODS.get(name, "").split():
                found[module.__name__][f"{name}.{method}"] = arguments_of(getattr(value, method))
    return dict(found)


def flag_tables():
    """A flag is only named if its nearest description above holds for this command too."""
    described = {}
    for command, helps in flags().items():
        rows = {}
        for flag, text in helps.items():
            either_split = re.sub("_grammar_(train|val)", "_grammar_{train,val}", flag)
            rows[either_split] = re.sub(r"[|*<]", r"\\\g<0>", text)
        new = {flag: text for flag, text in rows.items() if described.get(flag) != text}
        lines = [f"| `{flag}` | {text} |" for flag, text in new.items()]
        shared = ", ".join(f"`{flag}`" for flag in rows if flag not in new)
        described |= new
        table = "\n".join(["| Flag | |", "|---|---|", *lines]) if lines else ""
        parts = [f"## `{command}`", table, shared and f"As last described above: {shared}."]
        yield "\n\n".join(filter(None, parts))


def name_lists():
    for module, own in names().items():
        lines = [name if args is None else f"{name}({args})" for name, args in own.items()]
        yield "\n".join([f"## `{module}`", "", "```text", *lines, "```"])


def pages():
    generated = {REFERENCE / "commands.md": flag_tables(), REFERENCE / "python.md": name_lists()}
    return {
        path: "\n\n".join([path.read_text().partition(MARK)[0] + MARK, *parts]) + "\n"
        for path, parts in generated.items()
    }


def record():
    taken = {command: " ".join(own).replace(",", "") for command, own in flags().items()}
    return json.dumps({"names": names(), "flags": taken}, indent=1) + "\n"


if __name__ == "__main__":
    for path, text in ({Path(sys.argv[1]): record()} if sys.argv[1:] else pages()).items():
        path.write_text(text)
