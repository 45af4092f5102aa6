"""Python imports this at start-up, because `stepscope run` puts its folder on PYTHONPATH.

The script then runs as plain `python train.py`, as do the ranks that it may start itself. Every
interpreter that it starts reads this file, whatever its version and its packages.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

# Leave the import path as it would be without us, and run the file that this one hid.
_here = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start)
sys.path[:] = [entry for entry in sys.path if entry != _here]
_hidden = PathFinder.find_spec("sitecustomize")
try:
    if _hidden and _hidden.loader:
        _module = sys.modules["sitecustomize"] = module_from_spec(_hidden)
        _hidden.loader.exec_module(_module)
finally:
    if find_spec("stepscope") and find_spec("wrapt"):
        import_module("stepscope.launch.hooks").install()
    elif find_spec("torch"):
        sys.stderr.write("stepscope: not installed for " + sys.executable + ", so not metering\n")
