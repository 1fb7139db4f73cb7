"""The logs of Inspect and lm-evaluation-harness, as rows of answers."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlc_lab.base.errors import UserError

OUT_OF_TOKENS = ("max_tokens", "model_length")
"""Inspect's reasons for the end of a reply that is cut off."""
_NAMES = ("episode", "condition", "input")


def from_lm_eval(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """A line of a `--log_samples` file. Any other record is left as it is."""
    match record:
        case {"doc": dict(row), "resps": [[str(reply)]]}:
            return _naming(row) | {"reply": reply}
        case {"doc": _, "resps": _}:
            raise UserError("It must hold one reply. Run a task of mlc-export, without repeats.")
    return record


def is_inspect_log(path: Path, text: str = "") -> bool:
    """By its suffix, or for Inspect's other format by its first keys."""
    return path.suffix == ".eval" or (path.suffix == ".json" and '"eval": {' in text[:200])


def from_inspect(path: Path) -> Iterator[Mapping[str, Any]]:
    if find_spec("inspect_ai") is None:
        raise UserError(f"{path} is a log of Inspect. Install the extra inspect to read it.")
    from inspect_ai.log import read_eval_log

    try:
        log = read_eval_log(path.resolve(), resolve_attachments=True)
    except Exception as error:  # It raises those of zipfile, json and pydantic alike.
        raise UserError(f"Inspect cannot read {path}: {error!r:.200}. Copy it again.") from error
    if (log.eval.config.epochs or 1) > 1:
        raise UserError(f"{path} has several epochs. Run each alone, and name the logs as seeds.")
    for sample in log.samples or ():
        reasons = [choice.stop_reason for choice in sample.output.choices]
        if sample.error or not reasons or "content_filter" in reasons:
            raise UserError(
                f"In {path}, the request of sample {sample.id} failed or was filtered, which is "
                "no wrong answer. Ask it again, as by `inspect eval-retry`."
            )
        is_cut_off = any(reason in OUT_OF_TOKENS for reason in reasons)
        reply = {"reply": sample.output.completion, "cut_off": int(is_cut_off)}
        yield _naming(sample.metadata) | reply


def _naming(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in _NAMES if name in row}
