"""Run at start-up by every Python under ``steptop run``, so it must suit all versions, even 2.

It installs the import hook, takes this folder off the path, and gives way to the module that it
has displaced.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
if sys.hexversion >= 0x03070000:
    try:  # noqa: SIM105 (contextlib would be one more import in every process)
        __import__("_steptop_hook").install()
    except Exception:
        pass
sys.path[:] = [_path for _path in sys.path if os.path.abspath(_path) != _folder]

_this = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to
# Where there is no other, `site` takes the ImportError as it would have without us.
__import__("sitecustomize")
