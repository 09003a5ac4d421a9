"""`python -m pocketfed` is the `pocketfed` command."""

import sys

from pocketfed.cli.main import main

sys.exit(main())
