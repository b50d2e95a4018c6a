"""`python -m benchmarks.worker module:Class ARGUMENTS`: makes the object, and calls its methods as JSON lines say.

It imports nothing of Spillway, so that it runs in the peers' environments too.
"""

import importlib
import json
import os
import sys
from contextlib import closing


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what libraries print must not mix with the replies
    module, name = sys.argv[1].split(":")
    with closing(getattr(importlib.import_module(module), name)(*sys.argv[2:])) as target:
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(target, method)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main()
