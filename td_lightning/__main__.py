"""`python -m td_lightning` is the `td` command."""

import sys

from td_lightning.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
