"""Settings for Sphinx: sphinx-build docs site."""

project = "tqc_torchrl"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
default_role = "code"
myst_heading_anchors = 3
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
html_theme_options = {"page_width": "1150px", "description": "Truncated Quantile Critics on TorchRL"}
