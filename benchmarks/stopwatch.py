"""The lmexp command, which here also leaves the seconds of each step's passes and update in a file.

python benchmarks/stopwatch.py FILE [overrides]
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

from lmexp.commands import main
from lmexp.parallel.native.strategy import NativeStrategy

train_step = NativeStrategy.train_step
seconds: list[float] = []


def timed_train_step(*arguments: Any) -> Any:
    start = time.perf_counter()
    result = train_step(*arguments)
    seconds.append(time.perf_counter() - start)
    return result


if __name__ == "__main__":
    file = Path(sys.argv.pop(1))
    NativeStrategy.train_step = timed_train_step
    main()
    file.write_text(json.dumps(seconds))
