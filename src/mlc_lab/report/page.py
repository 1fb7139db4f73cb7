"""The report's one page, from `page.html`."""

import base64
from collections.abc import Mapping
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from mlc_lab.base.provenance import package_versions
from mlc_lab.evaluation.kinds import Kind
from mlc_lab.report.contents import Contents
from mlc_lab.report.hierarchy import drop
from mlc_lab.report.mechanism import EVIDENCE
from mlc_lab.report.mechanism_figures import TITLES


def render_page(contents: Contents, paper_files: Mapping[str, bytes]) -> bytes:
    def image(name: str) -> str:
        """A figure as an address. As an image, its labels can run nothing."""
        encoded = base64.b64encode(paper_files[f"figures/{name}.svg"]).decode()
        return f"data:image/svg+xml;base64,{encoded}"

    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters["lookup"] = dict.get
    page = templates.get_template("page.html").render(
        vars(contents),
        baselines=contents.baselines,
        Kind=Kind,
        drop=drop,
        image=image,
        evidence=EVIDENCE,
        titles=TITLES,
        version=package_versions()["mlc-lab"],
    )
    return page.encode()
