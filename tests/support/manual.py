import re
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


def code_blocks(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    return blocks
