"""The files of a training run: the checkpoint, the state for resuming, and the log."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.provenance import check_format_version
from mlc_lab.base.settings import differences
from mlc_lab.models import torch_files

STATE_FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFiles:
    checkpoint: Path

    def _beside(self, ending: str) -> Path:
        # Not `with_suffix`, under which run.1 and run.2 would share their files.
        return self.checkpoint.with_name(self.checkpoint.name.removesuffix(".pt") + ending)

    @property
    def state(self) -> Path:
        return self._beside(".state")

    @property
    def log(self) -> Path:
        return self._beside(".log.jsonl")

    @property
    def curve(self) -> Path:
        return self._beside(".loss.png")

    @property
    def tensorboard(self) -> Path:
        return self._beside(".tensorboard")

    def earlier_state(self, *, resume: bool) -> dict[str, Any] | None:
        """The state to go on from, or None for a new run. Raises rather than overwrite one."""
        if resume and self.state.exists():
            state = torch_files.read(self.state)
            check_format_version(state.get("format_version"), STATE_FORMAT_VERSION, self.state)
            return state
        if resume and self.checkpoint.exists():
            raise UserError(
                f"{self.checkpoint} exists, but {self.state}, which --resume needs, does not. To "
                "train these weights further, give them to --init-from with another --fn_out_model."
            )
        for path in (self.checkpoint, self.state):
            if path.exists():
                raise UserError(
                    f"{path} exists. Give --resume to go on with that run, or choose another "
                    "--fn_out_model or --dir_model."
                )
        return None

    def check_unchanged(self, was: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        if changes := differences(was, now):
            raise UserError(
                f"Cannot resume {self.checkpoint}: {'; '.join(changes)}. Restore the earlier "
                "setting, or start a new run under another --fn_out_model."
            )

    def write_state(self, state: Mapping[str, Any]) -> None:
        torch_files.write(self.state, {"format_version": STATE_FORMAT_VERSION, **state})

    def write_log(self, records: Sequence[Mapping[str, float]]) -> None:
        atomic.write_text(self.log, "".join(json.dumps(record) + "\n" for record in records))
