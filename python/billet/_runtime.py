"""What this interpreter is, to agents and clients."""

import sys

from ._native import VERSION

__version__ = VERSION

# Functions travel as bytecode, which differs between minor versions.
HANDLER = f"python{sys.version_info.major}.{sys.version_info.minor}"
