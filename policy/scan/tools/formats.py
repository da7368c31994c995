"""Reads each kind of settings file into a tree of dicts and lists, and writes such a tree back.

A copy is always written from the tree, so comments, in which old tokens linger, never come along.
`parse` raises ValueError for text that it cannot read. Parsers are imported when a file needs one.
"""

import contextlib
import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from stockade.policy import bounded_toml

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

Tree = dict[str, Any]

_MOST_ALIASES = 20
_LARGEST_EXPANDED = 1 << 21
_LONGEST_SECTION = 256
_DEEPEST = 20
_LARGEST_WITH_COMMENTS = 1 << 16


class Format(Struct, frozen=True):
    parse: Callable[[str], Tree]
    render: Callable[[Tree], str]


def _unquoted(text: str) -> str:
    """Return the string that a value spells, without its quotes or the comment after it."""
    if quoted := re.match(r'"(?:[^"\\]|\\.)*"', text):
        return msgspec.json.decode(quoted[0], type=str)
    if quoted := re.match(r"'([^']*)'", text):
        return quoted[1]
    return re.sub(r"\\([;#])", r"\1", re.split(r"(?<!\\)[;#]", text)[0]).strip()


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()


def _lines(text: str) -> list[str]:
    return [line for line in map(str.strip, text.split("\n")) if line and line[0] not in "#;"]


def _parse_npmrc(text: str) -> Tree:
    tree: Tree = {}
    section = ""
    for line in _lines(text):
        if line[0] == "[" and line[-1] == "]":
            if len(section := f"{line[1:-1]}.") > _LONGEST_SECTION:  # each key repeats it
                raise ValueError("A section's name is too long.")
            continue
        key, assigns, value = (part.strip() for part in line.partition("="))
        key, value = section + _unquoted(key), _unquoted(value) if assigns else "true"
        if key.endswith("[]"):
            if not isinstance(earlier := tree.setdefault(key[:-2], []), list):
                tree[key[:-2]] = [earlier]
            tree[key[:-2]].append(value)
        else:
            tree[key] = value
    return tree


def _render_npmrc(tree: Tree) -> str:
    return "".join(
        f"{key}{'[]' * isinstance(values, list)}="
        f"{_quoted(value) if re.search('[^!$%(-:<-~]', value) else value}\n"
        for key, values in tree.items()
        for value in (values if isinstance(values, list) else [values])
    )


def _parse_yarnrc(text: str) -> Tree:
    pairs = (re.match(r'("[^"]*"|[^\s"]+?):?(?:\s+|$)(.*)', line) for line in _lines(text))
    return {_unquoted(pair[1]): _unquoted(pair[2]) for pair in pairs if pair}


def _render_yarnrc(tree: Tree) -> str:
    return "".join(
        f"{_quoted(key)} {value if re.fullmatch('true|false|[0-9]+', value) else _quoted(value)}\n"
        for key, value in tree.items()
    )


def _parse_go(text: str) -> Tree:
    return {key: value for key, _, value in (line.partition("=") for line in _lines(text))}


def _render_go(tree: Tree) -> str:
    return "".join(f"{key}={value}\n" for key, value in tree.items())


def _parse_ini(text: str) -> Tree:
    import configparser

    if re.search(r"(?<![^\S\n])[^\S\n]{256}", text):  # the parser takes time in their square
        raise ValueError("It has too many blanks in a row.")
    parser = configparser.RawConfigParser(strict=False, default_section="\0")
    try:
        # Mercurial's directives, such as `%include FILE`, become keys that no allowlist has.
        parser.read_string(re.sub(r"(?m)^%(\w+).*", r"[\1]\n\1 =", "[top]\n" + text))
    except configparser.Error as error:
        raise ValueError from error
    return {name: dict(parser[name]) for name in parser.sections()}


def _render_ini(tree: Tree) -> str:
    lines = []
    for name, section in tree.items():
        lines.append(f"[{name}]\n")
        lines += (
            f"{key} = {value}".replace("\n", "\n    ") + "\n" for key, value in section.items()
        )
    return "".join(lines)


def _render_toml(tree: Tree) -> str:
    import tomli_w

    return tomli_w.dumps(tree)


def _parse_yaml(text: str) -> Tree:
    import yaml  # type: ignore[import-untyped, unused-ignore]

    # Each alias can double the size, and deep nesting overflows the stack of the loader in C.
    aliases, size = 0, 0
    starts: list[tuple[str | None, int]] = []  # each open collection's anchor, and the size before
    sizes: dict[str | None, int] = {}
    try:
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if isinstance(event, yaml.AliasEvent):  # one inside its own anchor has no end
                aliases, size = aliases + 1, size + sizes.get(event.anchor, _LARGEST_EXPANDED)
            elif isinstance(event, yaml.ScalarEvent):
                sizes[event.anchor] = 1 + len(event.value)
                size += sizes[event.anchor]
            elif isinstance(event, yaml.CollectionStartEvent):
                starts.append((event.anchor, size))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = starts.pop()
                sizes[anchor] = (size := size + 1) - before
            if aliases > _MOST_ALIASES or len(starts) > _DEEPEST or size > _LARGEST_EXPANDED:
                raise ValueError
        return msgspec.yaml.decode(text, type=Tree | None) or {}
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # a wrong tag gives the last two
        raise ValueError from error


def _render_yaml(tree: Tree) -> str:
    return msgspec.json.format(msgspec.json.encode(tree)).decode() + "\n"  # JSON is YAML too


def _parse_xml(text: str) -> Tree:
    from xml.etree import ElementTree

    def convert(element: "Element") -> Tree | str:
        children: Tree = {}
        for child in element:
            children.setdefault(child.tag.rpartition("}")[2], []).append(convert(child))
        return children or (element.text or "").strip()

    if "<!ENTITY" in text:
        raise ValueError("Each entity can multiply its size.")
    try:
        tree = convert(ElementTree.fromstring(text))
    except ElementTree.ParseError as error:
        raise ValueError from error
    return tree if isinstance(tree, dict) else {}


def _render_xml(tree: Tree) -> str:
    from xml.etree import ElementTree

    def convert(tag: str, content: Tree | str) -> "Element":
        element = ElementTree.Element(tag)
        if isinstance(content, str):
            element.text = content
        else:
            element.extend([convert(name, child) for name in content for child in content[name]])
        return element

    ElementTree.indent(top := convert("settings", tree))
    return ElementTree.tostring(top, "unicode") + "\n"


def _as_table(value: object) -> Tree:
    if not isinstance(value, dict):
        raise ValueError("It holds no object.")
    return value


def _parse_json(text: str) -> Tree:
    return _as_table(json.loads(text))


def _parse_jsonc(text: str) -> Tree:
    """Few such files have comments, and the parser for those reads only some kilobytes a second."""
    with contextlib.suppress(json.JSONDecodeError):
        return _parse_json(text)
    if len(text) > _LARGEST_WITH_COMMENTS:
        raise ValueError("It is too large.")
    import json5

    return _as_table(json5.loads(text))


def _render_json(tree: Tree) -> str:
    return json.dumps(tree, indent=2) + "\n"


NPMRC = Format(_parse_npmrc, _render_npmrc)
YARNRC = Format(_parse_yarnrc, _render_yarnrc)
GO_ENV = Format(_parse_go, _render_go)
INI = Format(_parse_ini, _render_ini)
TOML = Format(bounded_toml.loads, _render_toml)
YAML = Format(_parse_yaml, _render_yaml)
JSON = Format(_parse_json, _render_json)
JSONC = Format(_parse_jsonc, _render_json)
MAVEN_XML = Format(_parse_xml, _render_xml)
"""In this tree each tag has a list of its elements, even if there is only one."""
