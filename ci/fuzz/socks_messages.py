"""A SOCKS message is refused, or it means the same however it is cut and names one plain host."""

from harness import fuzz

from stockade.broker.network import socks
from stockade.policy.rules import hosts


def check(data: bytes) -> None:
    named = b"\5\1\0\3%c%s\1\xbb" % (len(data[:255]), data[:255])
    for parse in (socks.parse_greeting, socks.parse_login, socks.parse_request):
        for message in (data, named):
            try:
                found = parse(message)
            except socks.Malformed:
                continue
            if found is None:
                assert len(message) < 513
                continue
            value, end = found
            assert parse(message[:end]) == found and parse(message[: end - 1]) is None
            if isinstance(value, tuple):
                assert hosts.parse_endpoint(hosts.endpoint(*value)) == value
                assert value[0].isascii() and value[0] == value[0].lower()


if __name__ == "__main__":
    fuzz(check, b"\5\1\0", "localhost", "::ffff:", "0x7f", "127.0.0.1", "xn--", "ß", "。", "\uff11")
