"""MkDocs hooks that gather the site's pages from the repository, and write those of the API reference.

Each file keeps its path from the repository's root, so one relative link works both there and on the site.
"""

import ast
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
PAGE_PATTERNS = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**/*.md", "papers/*.md")
API_INDEX = "docs/api.md"
MODULE_IN_TABLE = re.compile(r"^\| `(samesum[\w.]*)` \|", re.MULTILINE)
LINK_TARGET = re.compile(r"\]\(([^)#:\s]+)[)#]")


def public_modules() -> list[str]:
    """Return the modules that the table of the API's index lists."""
    return MODULE_IN_TABLE.findall((ROOT / API_INDEX).read_text())


def module_source(module: str) -> Path:
    """Return the file that defines a module or a package."""
    path = ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def reference_page(module: str) -> str:
    """Return a page with a mkdocstrings directive for each name in the module's `__all__`, but for other packages'."""
    tree = ast.parse(module_source(module).read_text())
    assignments = [node for node in tree.body if isinstance(node, ast.Assign)]
    [names] = [ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "__all__"]
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    foreign = {alias.name for node in imports if not str(node.module).startswith("samesum") for alias in node.names}
    paths = [f"{module}.{name}" for name in names if name not in foreign]
    modules_with_a_page = public_modules()
    directives = [f"::: {path}" for path in paths if path not in modules_with_a_page]
    return "\n\n".join([f"# {module}", (ast.get_docstring(tree) or "").replace("[", r"\["), *directives])


def linked_files(page: str) -> set[str]:
    """Return the files that a page links to. MkDocs itself reports a link that leads nowhere."""
    targets = LINK_TARGET.findall((ROOT / page).read_text())
    paths = {posixpath.normpath(posixpath.join(posixpath.dirname(page), target)) for target in targets}
    return {path for path in paths if (ROOT / path).is_file()}


def on_config(config: MkDocsConfig) -> None:
    """Add each module's page to the navigation."""
    [section] = [entry["API reference"] for entry in config.nav if "API reference" in entry]
    section.extend({module: f"docs/api/{module}.md"} for module in public_modules())


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages, the plots, tables and sources that they link to, and the API reference."""
    pages = {path.relative_to(ROOT).as_posix() for pattern in PAGE_PATTERNS for path in ROOT.glob(pattern)}
    for path in sorted(pages.union(*map(linked_files, pages))):
        files.append(File(path, str(ROOT), config.site_dir, config.use_directory_urls))
    for module in public_modules():
        files.append(File.generated(config, f"docs/api/{module}.md", content=reference_page(module)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Link the index's modules to their pages, which exist only on the site."""
    if page.file.src_uri == API_INDEX:
        return MODULE_IN_TABLE.sub(r"| [`\1`](api/\1.md) |", markdown)
    # Python-Markdown starts a table only after a blank line, and the comment of a generated table has none.
    return markdown.replace("-->\n|", "-->\n\n|")
