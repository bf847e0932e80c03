"""The troubleshooting page quotes messages that the code has."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/troubleshooting.md"


@pytest.mark.skipif(not PAGE.exists(), reason="a pack has no manual")
def test_each_quoted_message_is_in_the_source():
    files = [*ROOT.glob("src/**/*.cc"), *ROOT.glob("python/**/*.cc"), *ROOT.glob("python/**/*.py")]
    source = re.sub(r'"\s*\n\s*f?"', "", "".join(file.read_text() for file in files))
    cells = re.findall(r"^\| (`.*?`) \|", PAGE.read_text(), re.MULTILINE)
    messages = [message for cell in cells for message in re.findall(r"`(.*?)`", cell)]
    assert messages
    patterns = {x: '[^"]*'.join(map(re.escape, x.split("…"))) for x in messages}
    assert [x for x, pattern in patterns.items() if not re.search(pattern, source)] == []
