import os
from importlib.metadata import version as installed

from sphinx_astropy.conf.v1 import *  # noqa: F403
from sphinx_astropy.conf.v1 import exclude_patterns, extensions

project = "spectral_pmf"
author = "The spectral_pmf developers"
copyright = f"2027, {author}"
version = release = installed("spectral-pmf")

extensions.append("myst_nb")
exclude_patterns.append("**.ipynb_checkpoints")
default_role = "py:obj"

# Links to other manuals need the network, and the build has to pass without it.
if not os.environ.get("SPECTRAL_PMF_ONLINE"):
    intersphinx_mapping = {}

automodapi_inheritance_diagram = False
numpydoc_xref_param_type = False
numpydoc_show_class_members = False

plot_include_source = True
plot_formats = [("png", 100)]
plot_html_show_formats = plot_html_show_source_link = False
plot_rcparams = {}
plot_apply_rcparams = False

nb_execution_mode = "force"
nb_execution_timeout = 300
nb_execution_raise_on_error = True
nb_output_stderr = "remove"
if not (os.environ.get("SPECTRAL_PMF_ONLINE") or os.environ.get("SPECTRAL_PMF_L1448")):
    nb_execution_excludepatterns = ["*l1448*"]

html_title = f"{project} {release}"
html_theme = "pydata_sphinx_theme"
html_sidebars = {"*": []}
html_favicon = None
html_theme_options = {"header_links_before_dropdown": 6, "navigation_with_keys": False}
