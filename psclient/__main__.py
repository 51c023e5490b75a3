"""`python -m psclient` is the `psclient` command."""

import sys

from psclient.cli import main

sys.exit(main())
