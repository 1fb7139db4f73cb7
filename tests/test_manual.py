import json
import re
import tomllib

import pytest
import surface


@pytest.fixture(scope="module", params=["1.0.0", "1.1.0", "1.2.0"])
def released(request, root):
    return json.loads((root / "tests/formats" / request.param / "surface.json").read_text())


def test_the_reference_lists_todays_names_and_flags():
    for path, text in surface.pages().items():
        assert path.read_text() == text, "Run tests/surface.py."


def test_every_released_name_still_takes_its_arguments(released):
    now = surface.names()
    for module, names in released["names"].items():
        for name, arguments in names.items():
            # New arguments may follow the released ones, and a default may become None.
            released_ones = (arguments or "").removesuffix("**options").rstrip(", ").split(", ")
            for was, own in zip(released_ones, (now[module][name] or "").split(", "), strict=False):
                assert own in (was, f"{was.partition('=')[0]}=None") or not was, name
            assert len((now[module][name] or "").split(", ")) >= len(released_ones), name


def test_every_released_flag_is_still_taken(released):
    now = surface.flags()
    for command, flags in released["flags"].items():
        assert set(flags.split()) <= set(re.split(",? ", " ".join(now[command]))), command


def test_a_flag_that_takes_a_list_adds_to_it_when_given_again():
    lists = [a for parser in surface.parsers() for a in parser._actions if a.nargs == "+"]
    assert {type(action).__name__ for action in lists} == {"_ExtendAction"}


def test_the_citation_names_this_version(root):
    version = tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]
    assert f"\nversion: {version}\n" in (root / "CITATION.cff").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_is_in_the_readme(root):
    broken = []
    for page in (*root.glob("*.md"), *root.glob("[a-z]*/*.md"), *root.glob("docs/*/*.md")):
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link, anchor))
    assert broken == []
    listed = re.findall(r"\((docs/[\w/-]+\.md)\)", (root / "README.md").read_text())
    assert set(listed) == {path.relative_to(root).as_posix() for path in root.glob("docs/**/*.md")}
