"""How large an image may be, and the error for one that cannot be used."""

LAYERS = 128  # Docker builds no more, and an overlay takes 500 with the layers of forks
ENTRIES = 2_000_000  # in one layer
NAME_BYTES = 2**28  # of all the names and links' targets in one layer, which are kept in memory
ARCHIVE_FILES = 20_000
BYTES = 128 * 2**30  # of one layer or compressed archive, once it is decompressed
DEPTH = 128  # names in a path
HEADER_BYTES = 2**20  # of one entry's tar headers
JSON_BYTES = 4 * 2**20  # what registries accept for a manifest
MANIFESTS = 256  # that are read on the way from an index to an image


class BadImage(Exception):
    """The image cannot be used. The message completes "the image NAME cannot be used: ..."."""

    def __init__(self, cause: str, remedy: str = "fetch or build it again") -> None:
        super().__init__(cause)
        self.remedy = remedy


def check(amount: int, most: int, what: str) -> None:
    """Raise BadImage if `amount` is over the limit."""
    if amount > most:
        raise BadImage(f"it has more than {most:,} {what}", "use a smaller image")


def quoted(name: bytes | str) -> str:
    """Return a name from an image as short, inert text for a message."""
    text = name.decode(errors="replace") if isinstance(name, bytes) else name
    return ascii(text if len(text) <= 200 else text[:200] + "...")
