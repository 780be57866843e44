"""How a process that the user's code starts gets the alias: this folder is on its path."""

import importlib
import sys

from corkserve.framework.alias.hook import alias_bentoml

del sys.modules[__name__]
alias_bentoml()
importlib.import_module(__name__)
