"""Disposable environments: seeds, images, the overlay that holds a session's files, and forks."""
