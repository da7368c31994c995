"""A port of the session's, as the host reaches it."""

from stockade.broker.network.gateway import Listener


class Exposure:
    """It lasts until it or its session is closed. Every user of the machine can connect to it."""

    def __init__(self, listener: Listener | None, port: int) -> None:
        self._listener = listener
        self.port = listener.port if listener else port
        """On the host's 127.0.0.1."""
        self.url = f"http://127.0.0.1:{self.port}"

    def close(self) -> None:
        if self._listener:
            self._listener.close()
