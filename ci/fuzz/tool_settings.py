"""A settings file is refused with ValueError, or its allowed part is of a size in proportion."""

import configparser  # noqa: F401  (the parsers are imported late, which would count as their time)
from xml.etree import ElementTree  # noqa: F401

import json5  # noqa: F401
import yaml  # noqa: F401
from harness import fuzz

from stockade.policy.scan.tools import formats, reading
from stockade.policy.scan.tools.allowlist import FILES
from stockade.policy.scan.tools.filtering import Filter

OTHERS = (formats.JSON, formats.JSONC, formats.YAML, formats.TOML)


def check(data: bytes) -> None:
    choice, content = sum(data[:1]) % (len(FILES) + len(OTHERS)), data[1:]
    try:
        if choice < len(FILES):
            row = FILES[choice]
            tree = reading.parsed(row, content)
            copy = row.format.render(Filter(row.keys, "/home/a", {}, bool).apply(tree))
        else:
            copy = repr(OTHERS[choice - len(FILES)].parse(content.decode(errors="replace")))
    except (ValueError, RecursionError):
        return
    assert len(copy) < (1 << 22) + 100 * len(content)


if __name__ == "__main__":
    fuzz(
        check,
        *("registry=", "registry: ", "registry ", "https://u:p@a.test/", "[global]\n", "cafile="),
        *("index-url = ", "[http]\n", "proxy = ", "[[index]]\nurl = ", '"a"', "${A}", "a[]="),
        *(
            "&a ",
            "*a",
            "<<: ",
            "!!binary ",
            "!!set ",
            "!!timestamp ",
            "2001-01-01",
            "channels:\n- ",
        ),
        *("<settings>", "</settings>", "<mirrors><mirror><url>", "</url></mirror></mirrors>"),
        *('<!DOCTYPE a [<!ENTITY a "aa">]>', "&a;", '<?xml version="1.0" encoding="a"?>'),
        *("//a\n", "{a:", "%include ", "GOPROXY=", "a.a.a.a", "\\ud800", "1e999"),
    )
