"""Results as figures, tables and a page."""

import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlc_lab.evaluation.results import Result
    from mlc_lab.report.writing import Report


class _Callable(ModuleType):
    """`mlc_lab.report` names both this package and a function, so the package can be called."""

    def __call__(
        self, results: "Sequence[Result | str | Path]", out_dir: str | Path, **options: Any
    ) -> "Report":
        from mlc_lab.report.writing import write_report

        return write_report(results, out_dir, **options)


sys.modules[__name__].__class__ = _Callable
