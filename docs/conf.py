"""Sphinx settings."""

import pyamqprpc

project = "pyamqprpc"
release = pyamqprpc.__version__
extensions = ["sphinx.ext.autodoc"]
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
include_patterns = ["**.rst"]  # not the tables that other pages include
