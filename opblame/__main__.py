"""`python -m opblame`."""

import sys

from opblame.cli import main

sys.exit(main())
