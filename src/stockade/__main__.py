"""`python -m stockade`."""

import os
import sys

# `-m` puts the current folder first, where the workspace could stand in for any module.
if sys.path[0] == os.getcwd():
    sys.path.pop(0)

from stockade.broker.cli.entry import main

main()
