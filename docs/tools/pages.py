"""MkDocs hooks that make pages from the README, the examples and the lists of public names."""

import ast
import logging
import re
from importlib import import_module
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_DOCS = Path(__file__).parents[1]
_LOG = logging.getLogger("mkdocs.hooks.pages")


def _home() -> str:
    readme = (_DOCS.parent / "README.md").read_text(encoding="utf-8")
    # Its links start from the repository's root, and a page's from docs/.
    return re.sub(r"\]\((?!https?:|#)", "](../", readme).replace("](../docs/", "](")


def _examples() -> str:
    parts = ["# Examples", "Whole scripts, from the repository's `examples/` folder."]
    for script in sorted((_DOCS.parent / "examples").glob("*.py")):
        source = script.read_text(encoding="utf-8")
        summary = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
        parts += [f"## {script.stem}", summary, f"```python\n{source}```"]
    return "\n\n".join(parts)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "index.md", content=_home()))
    files.append(File.generated(config, "examples.md", content=_examples()))
    return files


def _public_names(marker: re.Match[str]) -> str:
    return "\n\n".join(f"::: {marker[1]}.{name}" for name in import_module(marker[1]).__all__)


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    def inside_the_site(link: re.Match[str]) -> str:
        text, target = link[1], Path(link[2])
        if not (_DOCS.parent / target).exists():
            _LOG.warning("%s links to %s, which does not exist.", page.file.src_uri, target)
        if target.parts[0] != "examples":
            return text
        return f"[{text}](examples.md{f'#{target.stem}' if target.suffix else ''})"

    markdown = re.sub(r"\[([^][]+)\]\(\.\./([^)]+)\)", inside_the_site, markdown)
    return re.sub(r"<!-- The public names of (\S+) -->", _public_names, markdown)
