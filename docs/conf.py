"""Sphinx's settings. The source folder is the repository's root, so that links work there and on the site."""

project, author = "graphopt", "the graphopt authors"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order, autodoc_typehints, autoclass_content = "bysource", "none", "both"
default_role = "code"
html_theme, html_title, html_show_copyright = "furo", "graphopt", False
