"""Lattices to view, and reading what a page holds."""

import json
import re
import sys
from types import SimpleNamespace

import torch

import td_core as td


def holed(shape, share=0.5, **options):
    valid = torch.rand(shape, generator=torch.Generator().manual_seed(1)) < share
    return td.Lattice(shape, valid=valid, **options)


def scene_in(path):
    """The scene that the page at ``path`` carries."""
    return json.loads(re.search(r'id="scene">(.*?)</script>', path.read_text("utf-8"))[1])


def pretend_notebook(monkeypatch, shell):
    """Stand in for IPython with ``shell`` running. The list returned collects its HTML output."""
    shown = []

    def display(bundle, raw):
        assert raw
        shown.append(bundle["text/html"])

    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    return shown
