"""The program behind ``support.td_in_turn``. Lightning starts the other ranks as copies of it."""

import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

from td_lightning.cli.main import main

if __name__ == "__main__":
    first, outcomes = "LOCAL_RANK" not in os.environ, {}
    for name, words in json.loads(sys.argv[1]).items():
        with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
            status = main(words)
        outcomes[name] = status, out.getvalue(), err.getvalue()
    if first:
        print(json.dumps(outcomes))
