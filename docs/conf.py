"""Sphinx's settings. The source folder is the repository's root, so that links work there and on the site."""

import re

project, author = "graphopt", "the graphopt authors"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
myst_heading_anchors = 3
autodoc_default_options = {"undoc-members": True}
autodoc_member_order, autodoc_typehints, autoclass_content = "bysource", "none", "both"
default_role = "code"
html_theme, html_title, html_show_copyright = "furo", "graphopt", False


def add_navigation(app, name, source):
    """Make the site's sidebar from the README's tables of pages. A page that they lack gives a warning."""
    if name != root_doc:
        return
    _, *sections = source[0].partition("\n## Documentation\n")[2].split("\n### ")
    for section in sections:
        caption = section.partition("\n")[0]
        pages = "\n".join(re.findall(r"^\| \[.*?\]\((.*?)\)", section, re.MULTILINE))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n{pages}\n```\n"


def setup(app):
    app.connect("source-read", add_navigation)
