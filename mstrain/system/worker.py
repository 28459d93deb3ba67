"""The program of a `ProcessPool`'s workers: worker.py MODULE FILE FUNCTION [SYS_PATH...]

FILE is empty unless the module is to be loaded without importing the packages around it.
"""

import os
import pickle
import sys
import threading
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from queue import SimpleQueue
from typing import Any


def serve(module_name: str, file: str, function_name: str, *search_path: str) -> None:
    # The function must not read our requests, nor print into our answers.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[:] = search_path
    if file and (spec := spec_from_file_location(module_name, file)) and spec.loader:
        spec.loader.exec_module(sys.modules.setdefault(module_name, module_from_spec(spec)))
    function = getattr(import_module(module_name), function_name)
    calls: SimpleQueue[tuple[Any, ...]] = SimpleQueue()

    def receive() -> None:
        """End the process when its parent has gone, even in the middle of a call."""
        try:
            while True:
                calls.put(pickle.load(requests))
        finally:
            os._exit(1)

    threading.Thread(target=receive, daemon=True).start()
    while True:
        result = function(*calls.get())
        sys.stdout.flush()
        pickle.dump(result, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])
