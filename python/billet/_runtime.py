"""The package's version, and the handler name by which agents and clients identify this interpreter."""

import sys

from ._native import VERSION

__version__ = VERSION

# The name includes the Python version because functions travel as bytecode, which differs between minor versions.
HANDLER = f"python{sys.version_info.major}.{sys.version_info.minor}"
