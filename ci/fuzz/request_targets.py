"""A request is refused, or it is sent on as it was judged and no decoding moves its path."""

import re
from urllib.parse import unquote

import h11
from harness import fuzz

from stockade.broker.network import requests
from stockade.broker.network.http_error import HttpError
from stockade.policy.profiles import Effect
from stockade.policy.rules.http import HttpRule, HttpRules

RULES = HttpRules(
    [
        HttpRule("a.test", Effect.ALLOW, ("GET",), "/p/**"),
        HttpRule("a.test", Effect.DENY, (), "/p/s/**"),
    ]
)


def check(data: bytes) -> None:
    try:
        request = h11.Request(method="GET", target=data, headers=[("host", "a.test")])
        reading = requests.read(request, "https", "a.test", 443)
    except (h11.LocalProtocolError, HttpError):
        return
    path = reading.need.path
    sent = path.encode() + reading.query
    assert data.endswith((sent, sent[1:]))
    assert dict(reading.headers)[b"Host"] == b"a.test"
    rule = RULES.match("GET", "a.test", 443, path)
    for _ in range(5):
        names = [name.partition(";")[0] for name in re.split(r"[/\\]", path)]
        assert not {".", ".."} & {*names}
        if rule and rule.effect is Effect.ALLOW:
            first, second, *_ = (*filter(None, names), "")
            assert unquote(first) == "p" and second.lower() != "s"
        path = unquote(path)


if __name__ == "__main__":
    fuzz(check)
