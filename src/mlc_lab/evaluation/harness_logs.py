"""The logs of Inspect and lm-evaluation-harness, as rows of answers."""

from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlc_lab.base.errors import UserError
from mlc_lab.base.table_files import Record
from mlc_lab.base.text import read_text

# The columns of an exported row that say which query it is.
_OF_THE_QUERY = ("episode", "condition", "input", "target", "support")
_SAMPLES_NAMED = 5


def from_lm_eval(cells: dict[str, Any]) -> dict[str, Any]:
    """Translate a line of a `--log_samples` file. Any other row is left as it is."""
    match cells:
        case {"doc": dict(row), "resps": [[reply]]}:
            return _query_of(row) | {"reply": reply}
        case {"doc": _, "resps": _}:
            raise UserError("It must hold one reply. Run a task of mlc-export, without repeats.")
    return cells


def is_inspect_log(path: Path) -> bool:
    """Tell by its suffix, or for Inspect's other format by its first keys."""
    return path.suffix == ".eval" or (
        path.suffix == ".json" and '"eval": {' in read_text(path)[:200]
    )


def failure_of(output: Any) -> str | None:
    """Say why an output of Inspect is no reply of the model, and what to do about that."""
    reasons = [choice.stop_reason for choice in output.choices]
    if "model_length" in reasons:
        return "passed the model's context. Shorten the prompt, or lower --max-tokens"
    if "content_filter" in reasons:
        return "met a content filter. Ask a server without one, or use other --vocabulary"
    if output.error or not reasons:
        return "got an error in place of a reply. Run the evaluation again"
    return None


def is_cut_off(output: Any) -> bool:
    return any(choice.stop_reason == "max_tokens" for choice in output.choices)


def from_inspect(path: Path) -> list[Record]:
    if find_spec("inspect_ai") is None:
        raise UserError(f"{path} is a log of Inspect. Install the extra inspect to read it.")
    from inspect_ai.log import read_eval_log

    try:
        log = read_eval_log(path.resolve(), resolve_attachments=True)
    except Exception as error:  # It raises those of zipfile, json and pydantic alike.
        raise UserError(f"Inspect cannot read {path}: {error!r:.200}. Copy it again.") from error
    if (log.eval.config.epochs or 1) > 1:
        raise UserError(f"{path} has several epochs. Run each alone, and name the logs as seeds.")
    failed, records = defaultdict(list), []
    for number, sample in enumerate(log.samples or (), start=1):
        if sample.limit:
            cause = f"hit Inspect's {sample.limit.type} limit. Raise it, and run again"
        elif sample.error and not sample.output.choices:
            cause = "failed. Ask again by `inspect eval-retry`"
        else:
            cause = failure_of(sample.output) or ""
        failed[cause].append(str(sample.id))
        reply = {"reply": sample.output.completion, "cut_off": is_cut_off(sample.output)}
        records.append(Record(number, _query_of(sample.metadata) | reply))
    if causes := [
        f"{len(ids)} sample(s) ({', '.join(ids[:_SAMPLES_NAMED])}) {cause}."
        for cause, ids in failed.items()
        if cause
    ]:
        raise UserError(f"In {path}, {' '.join(causes)} Such a request is no wrong answer.")
    return records


def _query_of(row: dict[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in _OF_THE_QUERY if name in row}
