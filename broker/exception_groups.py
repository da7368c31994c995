"""Keeps Stockade's own nurseries out of its callers' `except` clauses."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def unwrapped(*alike: type[Exception]) -> Iterator[None]:
    """Raise a lone exception as itself, and not in the group that a nursery puts it in.

    Of several whose types are all among `alike`, the first stands for the others.
    """
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        are_alike = group.split(alike)[1] is None
        while isinstance(error, BaseExceptionGroup) and (are_alike or len(error.exceptions) == 1):
            error = error.exceptions[0]
        if isinstance(error, BaseExceptionGroup):
            raise
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context
