"""Stockade on a Dask cluster."""

from stockade.broker.fleet import Outcome, map

__all__ = ["Outcome", "map"]
