"""The first import of the server that forks the workers. No other process may import it.

The server only imports, which makes no garbage, and collecting would add seconds to its start and to its exit.
"""

import atexit
import gc

gc.disable()
atexit.register(gc.freeze)
