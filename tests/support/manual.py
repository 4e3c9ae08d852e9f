"""The documentation's pages, and their blocks of code."""

import re

from harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
BLOCKS = [(page.stem, language, code) for page in PAGES for language, code in FENCE.findall(page.read_text())]
# The blocks that show what SOL makes of the architecture page's network, by the names after their fences.
STAGES = {name: code for page, name, code in BLOCKS if page == "architecture" and name not in ("", "python")}


def example(page, piece):
    """The page's one block with that piece of text."""
    (code,) = [code for name, _, code in BLOCKS if name == page and piece in code]
    return code
