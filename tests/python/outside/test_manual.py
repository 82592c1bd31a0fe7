import re
import sys

import pytest
from conftest import ROOT, on_ranks, succeeded

BLOCKS = {
    f"{page.name}:{number}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_manuals_python_runs(name):
    succeeded(on_ranks(2, sys.executable, "-c", BLOCKS[name]))
