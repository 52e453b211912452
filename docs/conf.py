"""Settings for the site that `make docs` builds."""

import diffho

project, release = "diffho", diffho.__version__
html_theme, html_title, html_show_copyright = "furo", "diffho", False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx-mathjax-offline"]
myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 3
# Docstrings quote names in single backticks.
default_role = "literal"
# jaxtyping's shapes would bury the names in a signature.
autodoc_typehints = "none"
napoleon_use_ivar, napoleon_attr_annotations = True, False
autodoc_inherit_docstrings = False
