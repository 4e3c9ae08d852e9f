"""The documentation's pages, and their blocks of code."""

import re

from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
BLOCKS = [(page.stem, language, code) for page in PAGES for language, code in FENCE.findall(page.read_text())]


def example(page, piece):
    """The page's one block with that piece of text."""
    (code,) = [code for name, _, code in BLOCKS if name == page and piece in code]
    return code
