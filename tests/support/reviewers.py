"""Reviewers that a test controls."""

import stockade


class Scripted:
    """Gives its answers in turn, then declines. It keeps the requests."""

    def __init__(self, *answers) -> None:
        self._answers = list(answers)
        self.requests: list[stockade.Request] = []

    async def __call__(self, request: stockade.Request):
        self.requests.append(request)
        return self._answers.pop(0) if self._answers else False


FOR_SESSION = stockade.Answer(True, stockade.Scope.SESSION)


async def next_request(events) -> stockade.Request:
    async for event in events:
        if event.kind == "approval_requested":
            return event.request
    raise AssertionError("the session closed without asking")
