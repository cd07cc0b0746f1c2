"""`python -m startile`."""

import sys

from startile.cli import main

sys.exit(main())
