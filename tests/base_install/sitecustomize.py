"""Python runs this in each process that a test starts. It hides transformers, which a user's install lacks too.

So these tests show that no command needs it. They also start sooner, since torchmetrics would import it.
"""

import sys
from importlib import metadata

_version = metadata.version


def version(name):
    if name == "transformers":
        raise metadata.PackageNotFoundError(name)
    return _version(name)


metadata.version = version
sys.modules["transformers"] = None
