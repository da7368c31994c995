"""File actions. They need no sandbox: a path is resolved and decided on, and what was decided on is
then opened with no link followed."""
