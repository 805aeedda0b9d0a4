"""Find the pages under the input paths, and the files that may contain images but cannot be examined."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import product
from pathlib import Path

from cutline.apps.alt_text.page import PAGE_SUFFIXES
from cutline.apps.alt_text.site import resolve_real_path
from cutline.data.file_listing import IMAGE_SUFFIXES, walk_directory
from cutline.errors import CutlineError

_DOCUMENT_EXTENSIONS = (
    "doc docm docx dotx epub fodp fodt ipynb mht mhtml mobi odp ods odt pages pdf ppsx ppt pptm pptx rtf "
    "xls xlsm xlsx"
)
_MARKUP_EXTENSIONS = (
    "adoc asciidoc creole dita djot markdoc mdoc mdtext mdwn mdx mediawiki mjml mkdn org qmd rdoc rest "
    "rmarkdown rmd rst shtm shtml svx tex textile typ wiki xht"
)
_TEMPLATE_EXTENSIONS = (
    "asp aspx astro cshtml eex ejs erb ftl gohtml haml handlebars hbs heex j2 jade jinja jinja2 jsp jsx "
    "latte liquid marko mustache njk nunjucks php phtml pug razor slim svelte templ tmpl tpl tsx "
    "twig vue webc"
)
UNSUPPORTED_SUFFIXES = frozenset(
    f".{name}" for name in f"{_DOCUMENT_EXTENSIONS} {_MARKUP_EXTENSIONS} {_TEMPLATE_EXTENSIONS}".split()
)
# `index.html.de` and `index.html.gz` are pages. `index.md.txt` and `index.html.bak` are not.
_NON_PAGE_SUFFIXES = IMAGE_SUFFIXES | {".bak", ".css", ".js", ".json", ".orig", ".svg", ".txt"}


@dataclass
class PageInputs:
    page_roots: dict[Path, Path] = field(default_factory=dict)
    """Maps each page to the root of its site. Includes unreadable paths, so that reading reports them."""
    unexamined: dict[Path, str] = field(default_factory=dict)
    """Maps each path that may contain images, but is not read, to the reason."""
    excluded: set[Path] = field(default_factory=set)


def find_inputs(paths: Sequence[str], root: Path | None, exclude_patterns: Sequence[str]) -> PageInputs:
    """Classify the files under `paths`. `root` defaults to each directory, or to each file's parent."""
    scanner = _PageScanner(exclude_patterns)
    if not all(pattern.strip("/") for pattern in exclude_patterns):
        raise CutlineError("--exclude needs a non-empty pattern")
    for name in paths:
        if not os.path.exists(name):  # noqa: PTH110 - Path("") is the working directory
            raise CutlineError(f"{name or repr(name)}: no such file or directory")
        path = resolve_real_path(Path(name))
        if root:
            site_root = resolve_real_path(root)
        elif path.is_dir():
            site_root = path
        else:
            site_root = path.parent
        if not path.is_relative_to(site_root):
            raise CutlineError(f"{name} is not under --root {root}")
        if path.is_dir():
            scanner.add_directory(path, site_root)
            continue
        file = resolve_real_path(Path(name).parent) / Path(name).name
        if not scanner.add_file(file, site_root) and not scanner.add_file(path, site_root):
            raise CutlineError(f"{name}: not an HTML or Markdown file ({', '.join(PAGE_SUFFIXES)})")
    scanner.add_directory_links()
    return scanner.inputs


class _PageScanner:
    def __init__(self, exclude_patterns: Sequence[str]) -> None:
        self.inputs = PageInputs()
        self._exclude_patterns = [pattern.removeprefix("**/").rstrip("/") for pattern in exclude_patterns]
        self._working_directory = Path.cwd()
        self._visited_directories: set[str] = set()
        self._directory_links: list[Path] = []

    def add_file(self, file: Path, root: Path) -> bool:
        """Record `file`, and return whether its type is one that can contain images."""
        is_page = file.suffix.lower() in PAGE_SUFFIXES
        if not is_page and not _has_unsupported_type(file):
            return False
        if self._is_excluded(file, root):
            self.inputs.excluded.add(file)
        elif is_page:
            # The suffix selects the parser, so a link keeps its own name if its target has another suffix.
            target = resolve_real_path(file)
            use_target = target.is_relative_to(root) and target.suffix == file.suffix
            self.inputs.page_roots.setdefault(target if use_target else file, root)
        else:
            self.inputs.unexamined[file] = f"{file.suffix.lower()} files are not supported"
        return True

    def add_directory(self, top_directory: Path, root: Path) -> None:
        errors: list[OSError] = []
        visited: set[str] = set()  # Not shared between inputs, since exclusions depend on each one's `root`.
        for entry in walk_directory(
            str(top_directory),
            visited,
            select_directory=lambda path: self._select_directory(Path(path), root),
            on_error=errors.append,
        ):
            self.add_file(Path(entry.path), root)
        self._visited_directories |= visited
        for error in errors:
            self.inputs.page_roots.setdefault(Path(error.filename), root)

    def add_directory_links(self) -> None:
        """Record the symbolic links whose target directories were not scanned under their own names."""
        for link in self._directory_links:
            if os.path.realpath(link) not in self._visited_directories:
                self.inputs.unexamined[link] = "a symbolic link to a directory. Pass it as another path"

    def _select_directory(self, directory: Path, root: Path) -> bool:
        if directory.name == "node_modules":
            return False
        if self._is_excluded(directory, root):
            self.inputs.excluded.add(directory)
            return False
        if os.path.islink(directory):  # noqa: PTH114 - Path.is_symlink raises PermissionError
            self._directory_links.append(directory)
            return False
        return True

    def _is_excluded(self, path: Path, root: Path) -> bool:
        """Match each pattern as a name, and as a path from `root` or from the working directory."""
        for pattern, base in product(self._exclude_patterns, (root, self._working_directory)):
            names = path.relative_to(base).parts if path.is_relative_to(base) else ()
            if any(fnmatch(name.lower(), pattern.lower()) for name in names):
                return True
            path_pattern = os.path.normpath(Path(glob.escape(str(base)), pattern)).lower()
            if any(fnmatch(str(prefix).lower(), path_pattern) for prefix in (path, *path.parents)):
                return True
        return False


def _has_unsupported_type(file: Path) -> bool:
    suffix = file.suffix.lower()
    has_inner_page_suffix = Path(file.stem).suffix.lower() in PAGE_SUFFIXES
    return suffix in UNSUPPORTED_SUFFIXES or (has_inner_page_suffix and suffix not in _NON_PAGE_SUFFIXES)
