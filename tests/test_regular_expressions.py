"""Before Python 3.11.5, a group with a possessive quantifier can match text that it should not.

Debian 12 has 3.11.2. An atomic group, as in `(?>(?:ab)*)`, means the same and works everywhere.
"""

import re
from pathlib import Path

TOP = Path(__file__).parent.parent
POSSESSIVE_GROUP = re.compile(r"(?<!\\)\)(?:[*+?]|\{[\w,{}]+\})\+")


def test_no_group_has_a_possessive_quantifier():
    assert all(map(POSSESSIVE_GROUP.search, ["(?:ab)*+", "(a|b)++", "(?:ab){{0,{MAX}}}+"]))
    files = [
        file for part in ("policy", "backends", "broker") for file in (TOP / part).rglob("*.py")
    ]
    assert files
    assert [file for file in files if POSSESSIVE_GROUP.search(file.read_text())] == []
