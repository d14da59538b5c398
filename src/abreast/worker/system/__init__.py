"""Everything that is specific to Linux. Elsewhere its readings are absent and its actions do nothing.

The rest of abreast needs POSIX alone, as macOS has it.
"""

import sys

LINUX = sys.platform == "linux"
