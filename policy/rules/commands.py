"""Matches command rules. They decide when to ask, and are no boundary: the sandbox is."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from stockade.policy.profiles import Effect
from stockade.policy.rules.shell_parser import Part, without_quoting

Words = tuple[str, ...]

MAX_COMPARISONS = 4000
"""The most times that a rule may be tried on one command. A long text counts several times."""
_CHARACTERS_PER_COMPARISON = 512


class CommandRule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Applies to commands whose arguments begin with `prefix`.

    With `rest`, the other arguments, joined by spaces, must match that too. In it `*` stands for
    any text, so "" allows no more arguments. Only such a rule may have an empty prefix.
    """

    prefix: Annotated[tuple[str, ...], Meta(max_length=64)]
    effect: Effect
    rest: str | None = None

    def __post_init__(self) -> None:
        if not self.prefix and not self.rest:
            raise ValueError("`prefix`: Expected at least one word, unless there is a `rest`")

    def __str__(self) -> str:
        rest = () if self.rest is None else (f"rest={self.rest!r}",)
        return " ".join(filter(None, (self.effect, shlex.join(self.prefix), *rest)))


def _by_program_name(words: Words) -> Words:
    return (words[0].rpartition("/")[2], *words[1:]) if words else words


def describe(rule: CommandRule) -> str:
    return f"commands: {rule}"


def matches(pattern: str, text: str) -> bool:
    """Whether a pattern, in which `*` is any text, matches the text. This never backtracks."""
    first, *pieces = pattern.split("*")
    if not pieces or not text.startswith(first):
        return text == pattern and not pieces
    at = len(first)
    for piece in pieces[:-1]:
        if (at := text.find(piece, at)) < 0:
            return False
        at += len(piece)
    return text[at:].endswith(pieces[-1])


def _has_rest(rule: CommandRule, words: Words, is_whole: bool) -> bool:
    """Whether the words after a rule's prefix match its `rest`, whatever unknown words follow."""
    if rule.rest is None:
        return True
    is_decided = is_whole or rule.rest.endswith("*")
    return is_decided and matches(rule.rest, " ".join(words[len(rule.prefix) :]))


def _could_have_rest(rule: CommandRule, words: Words) -> bool:
    """Whether some further words would make these match the rule's `rest`."""
    known = " ".join((*words[len(rule.prefix) :], ""))
    first, star, _ = (rule.rest or "").partition("*")
    return f"{first} ".startswith(known) or (bool(star) and known.startswith(first))


class CommandRules:
    """Rules are found by their prefixes, so a lookup costs the same for any number of those. Their
    order changes nothing."""

    def __init__(self, rules: Iterable[CommandRule]) -> None:
        self._allowing: dict[Words, list[CommandRule]] = {}
        self._stopping: dict[Words, list[CommandRule]] = {}
        self._ahead: dict[Words, CommandRule] = {}
        self._denying: list[CommandRule] = []
        self._rests: Counter[Words] = Counter()
        """For each prefix, how many comparisons its rules with a `rest` take on a short text."""
        self._longest = 0
        for rule in sorted(rules, key=lambda r: (r.effect.strictness, r.prefix, repr(r.rest))):
            self._longest = max(self._longest, len(rule.prefix))
            if rule.rest is not None:
                self._rests[_by_program_name(rule.prefix)] += 1 + rule.rest.count("*") // 8
            if rule.effect is Effect.DENY:
                self._denying.append(rule)
            if rule.effect is Effect.ALLOW:
                self._allowing.setdefault(rule.prefix, []).append(rule)
                continue
            prefix = _by_program_name(rule.prefix)
            self._stopping.setdefault(prefix, []).append(rule)
            self._ahead |= {prefix[:length]: rule for length in range(len(prefix))}

    def _with_prefix(
        self, index: dict[Words, list[CommandRule]], words: Words
    ) -> Iterator[CommandRule]:
        """Yield the rules whose prefixes these words begin with, the shortest first."""
        for length in range(min(len(words), self._longest) + 1):
            yield from index.get(words[:length], ())

    def can_judge(self, parts: Sequence[Part]) -> bool:
        """Whether trying the rules on these parts takes at most MAX_COMPARISONS."""
        count = 0
        for part in parts if self._rests else ():
            words = _by_program_name(part.words)
            lengths = range(min(len(words), self._longest) + 1)
            if rules := sum(self._rests[words[:length]] for length in lengths):
                size = sum(map(len, words)) + 8 * len(words)
                count += rules * (1 + size // _CHARACTERS_PER_COMPARISON)
        return count <= MAX_COMPARISONS

    def named_in(self, text: str) -> CommandRule | None:
        """Return a deny rule that an unread command may match: its text holds all of the prefix.

        Where even looking would take too long, any deny rule counts.
        """
        left = MAX_COMPARISONS
        for rule in self._denying:
            words = without_quoting(" ".join(_by_program_name(rule.prefix))).split()
            left -= (1 + len(words)) * (1 + len(text) // (8 * _CHARACTERS_PER_COMPARISON))
            if left < 0 or all(word in text for word in words):
                return rule
        return None

    def stopping(self, part: Part) -> CommandRule | None:
        """Return the strictest ask or deny rule that matches."""
        words, found = _by_program_name(part.words), None
        for rule in self._with_prefix(self._stopping, words) if words else ():
            is_match = any(_has_rest(rule, each, part.is_whole) for each in {words, part.words})
            if is_match and (found is None or rule.effect is Effect.DENY):
                found = rule
        return found

    def possibly_stopping(self, part: Part) -> CommandRule | None:
        """Return an ask or deny rule that the unknown rest of the part could match."""
        if part.is_whole:
            return None
        words = _by_program_name(part.words)
        undecided = (
            rule
            for rule in self._with_prefix(self._stopping, words)
            for each in {words, part.words}
            if rule.rest is not None and _could_have_rest(rule, each)
        )
        return self._ahead.get(words) or next(undecided, None)

    def allowing(self, part: Part) -> CommandRule | None:
        """Return an allow rule that matches the part as it is written."""
        if not (part.is_plain and part.words):
            return None
        rules = self._with_prefix(self._allowing, part.words)
        return next((rule for rule in rules if _has_rest(rule, part.words, part.is_whole)), None)
