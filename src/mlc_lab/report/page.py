"""The report's one page, from `page.html`."""

import base64
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from mlc_lab.base import paths
from mlc_lab.base.provenance import package_versions
from mlc_lab.evaluation.episode_scores import model_of
from mlc_lab.evaluation.kinds import Kind
from mlc_lab.report import glossary
from mlc_lab.report.answers import QUERIES
from mlc_lab.report.contents import Contents
from mlc_lab.report.hierarchy import drop
from mlc_lab.report.mechanism import EVIDENCE, mark_of_finding
from mlc_lab.report.mechanism_figures import TITLES
from mlc_lab.report.paper_files import scored_files
from mlc_lab.report.plots.palette import mark_of
from mlc_lab.report.profile_tables import edge_table, title_of

_TYPES = {"svg": "image/svg+xml", "pdf": "application/pdf", "csv": "text/csv", "tex": "text/x-tex"}


def render_page(contents: Contents, paper_files: Mapping[str, bytes]) -> bytes:
    files = {contents.queries: paper_files}
    if contents.other:
        files[contents.other.queries] = scored_files(contents.other, ("pdf", "svg"))
    marks = {model_of(model): mark_of(model) for model in contents.learners}

    def address(path: str, queries: str = contents.queries) -> str:
        """The page holds its files, so that it can be sent alone. As an image, none can run."""
        encoded = base64.b64encode(files[queries][path]).decode()
        return f"data:{_TYPES[path.rpartition('.')[2]]};base64,{encoded}"

    def tagged(texts: Iterable[str]) -> dict[str, str | None]:
        """The attribute by which an element goes when one of the learners that it names does."""
        own = [marks[name] for name in map(model_of, texts) if name in marks]
        return {"data-of": " ".join(own) or None}

    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters |= {"lookup": dict.get, "shell": shlex.join, "portable": paths.portable}
    helpers = address, tagged, drop, mark_of, model_of, mark_of_finding, edge_table, title_of
    templates.globals |= {helper.__name__: helper for helper in helpers}
    templates.globals |= vars(contents) | {
        "views": [contents, *filter(None, [contents.other])],
        "Kind": Kind,
        "QUERIES": QUERIES,
        "glossary": glossary,
        "evidence": EVIDENCE,
        "titles": TITLES,
        "version": package_versions()["mlc-lab"],
    }
    return templates.get_template("page.html").render().encode()
