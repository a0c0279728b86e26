"""A pytest plugin that hides the libraries for which some platforms have no wheels."""

import sys

sys.modules.update(simdjson=None, cykooz_resizer=None)
