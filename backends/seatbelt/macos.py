"""The parts of macOS that the backend relies on. All lie on its sealed system volume."""

import sys

IS_RUNNING = sys.platform == "darwin"

SANDBOX_EXEC = "/usr/bin/sandbox-exec"
LOG = "/usr/bin/log"
LIBRARY = "/usr/lib/libSystem.B.dylib"
"""It has `sandbox_check`."""
