"""Warns of settings that are valid, but do not mean what they seem to.

Such a spelling keeps its meaning, since policies rely on it. Each warning gives the spelling that
does what the person probably wanted. A check takes an entry and the alternatives of its braces, and
returns the end of a sentence, or None.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator

from stockade.policy import keys, paths
from stockade.policy.loading import spelling
from stockade.policy.loading.spelling import shown
from stockade.policy.rules.commands import CommandRule
from stockade.policy.settings import Settings

_MAX_WARNINGS = 10
_LONGEST = 256
"""A longer entry was not typed, and some of the checks take time in the square of its length."""
_WILDCARD = re.compile(r"[*?\[]")


def warnings(layers: Iterable[tuple[str, Settings]], workspace: str, home: str) -> list[str]:
    """Return the warnings for these settings, which are as they were written.

    Each comes with the name of its source, or with an empty name if it came from no file.
    """
    found = list(
        dict.fromkeys(
            f"{source}: {warning}" if source else warning
            for source, settings in layers
            for warning in _of_settings(settings, workspace, home)
        )
    )
    if (rest := len(found) - _MAX_WARNINGS) > 1:
        found[_MAX_WARNINGS:] = [f"{rest} more entries of the policy have warnings like these."]
    return found


def _of_settings(settings: Settings, workspace: str, home: str) -> Iterator[str]:
    for key in keys.of_kind(keys.GLOBS, keys.ROOTS):
        is_root = keys.KEYS[key].kind is keys.ROOTS
        for entry in getattr(settings, key) or ():
            if len(entry) > _LONGEST:
                continue
            path = paths.absolute(spelling.with_tilde(entry), workspace, home)
            # A name that exists as written is meant as written, unless it may be in two places.
            if os.path.lexists(path) and (is_root or ("*" not in entry and entry[0] != "/")):
                continue
            if problem := _of_root(entry) if is_root else _of_restriction(entry, workspace):
                yield f"In `{key}`, {shown(entry)} {problem}."
    for rule in settings.commands or ():
        if any(len(word) > _LONGEST for word in rule.prefix):
            continue
        if (words := _intended_prefix(rule)) != list(rule.prefix):
            written, meant = (json.dumps(w, ensure_ascii=False) for w in (rule.prefix, words))
            yield (
                f"In `commands`, each word of the prefix {written:.200} must equal one whole "
                f"argument; write {meant:.200}."
            )


def _of_root(entry: str) -> str | None:
    if re.search(r"[*?]|\{[^}]*,", entry):
        folder = re.sub(r"(/\*+)+/?\Z", "", entry)
        is_plain = folder and not re.search(r"[*?,]", folder)
        remedy = f"write {shown(folder)}" if is_plain else "name each path"
        return f"is one path, as only `read_only`, `hide` and `deny` take globs; {remedy}"
    return _unexpanded(entry, [entry])


def _of_restriction(entry: str, workspace: str) -> str | None:
    texts = [spelling.with_tilde(text) for text in spelling.alternatives(entry)]
    problems = (check(entry, texts) for check in _CHECKS)
    return next(filter(None, problems), None) or _outside_workspace(entry, texts, workspace)


def _negated(entry: str, texts: list[str]) -> str | None:
    if not entry.startswith("!"):
        return None
    return (
        "is no exception to other entries, but a name that begins with `!`; remove it and narrow "
        f"the others, or write {shown('./' + entry)} if that is the name"
    )


def _unexpanded(entry: str, texts: list[str]) -> str | None:
    for text in map(spelling.with_tilde, texts):
        if found := re.search(r"^~[\w.-]+(?=/)|\$[A-Z_]{2,}\w*|\$\{\w+\}", text):
            return (
                f"holds {shown(found[0])} as plain text, since only a leading ~ or $HOME is "
                "expanded; write the path out"
            )
    return None


def _spaced_braces(entry: str, texts: list[str]) -> str | None:
    tight = re.sub(r"\{[^{}]*,[^{}]*\}", lambda m: re.sub(r" ?([{,}]) ?", r"\1", m[0]), entry)
    if tight == entry:
        return None
    return f"takes the spaces in its braces as part of the names; write {shown(tight)}"


def _stars_in_a_name(entry: str, texts: list[str]) -> str | None:
    inside = re.compile(r"\*\*+(?=[^/*])|(?<=[^/*])\*\*+(?=/[^*])")
    if not any(map(inside.search, texts)):
        return None
    meant = re.sub(r"(?<=[^/*])\*\*+(?=/[^*])", "*/**", entry)
    meant = re.sub(r"([^/*]*)\*\*+(?=[^/*])", r"**/\1*", meant)
    return f"does not cross folders, as ** does that only as a whole name; write {shown(meant)}"


def _top_only(entry: str, texts: list[str]) -> str | None:
    names = [text.removesuffix("/**").rstrip("/") for text in texts]
    if any("/" in name for name in names):
        return None
    if not any(_WILDCARD.search(name) and name.strip("*") for name in names):
        return None
    return (
        f"matches only at the top of the workspace; write {shown('**/' + entry)} for any depth, "
        f"or {shown('./' + entry)} for the top alone"
    )


_CHECKS: tuple[Callable[[str, list[str]], str | None], ...] = (
    *(_negated, _unexpanded, _spaced_braces),
    *(_stars_in_a_name, _top_only),
)


def _outside_workspace(entry: str, texts: list[str], workspace: str) -> str | None:
    """Notice the leading slash of .gitignore, which there stands for the top of the project."""
    if not re.match(r"/[^/]", entry):
        return None
    for text in texts:
        fixed = text if not _WILDCARD.search(text) else _WILDCARD.split(text)[0].rpartition("/")[0]
        if fixed.strip("/"):
            is_suspect = os.path.lexists(workspace + fixed) or not os.path.lexists(
                "/" + fixed.split("/")[1]
            )
        else:
            is_suspect = not text.startswith("/**")
        if is_suspect:
            return (
                f"starts at the root of the disk; write {shown('.' + entry)} for the workspace's, "
                f"or {shown('/' + entry)} if the root is meant"
            )
    return None


def _intended_prefix(rule: CommandRule) -> list[str]:
    """Return the prefix with each run-together word split up, and without a final `*`.

    A program's real path may hold a space, and so may the value of an option, as in `sh -c`.
    """
    words: list[str] = []
    for word in rule.prefix:
        is_whole = words[-1].startswith("-") if words else "/" in word and os.path.exists(word)
        try:
            words += [word] if is_whole or len(word.split()) < 2 else shlex.split(word)
        except ValueError:  # an unmatched quote
            words += word.split()
    if len(words) > 1 and words[-1] == "*":
        return words[:-1]
    return [*words[:-1], words[-1].removesuffix(":*")] if words else []
