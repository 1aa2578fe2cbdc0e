"""Which contents a corpus's files had on each host, so that an unchanged copy need not be read again."""

import socket
from pathlib import Path

from zoo.errors import ZooError
from zoo.files import read_json, write_json


class Copies:
    """A file that maps each host to a stamp of the files' sizes and times, and a hash of their contents."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            hosts = read_json(path).items()
            self._hosts = {host: (str(stamp), str(contents)) for host, (stamp, contents) in hosts}
        except (OSError, TypeError, ValueError, ZooError):  # losing it only costs time
            self._hosts = {}

    def contents(self, stamp: str) -> str | None:
        """Any host's word will do, since hosts may share the corpus too."""
        return dict(self._hosts.values()).get(stamp)

    def record(self, stamp: str, contents: str) -> str | None:
        """Note this host's copy. Return what it held before, if no host holds that now."""
        _, before = self._hosts.get(socket.gethostname(), (None, None))
        self._hosts[socket.gethostname()] = (stamp, contents)
        write_json(self._path, self._hosts)
        return None if any(held == before for _, held in self._hosts.values()) else before
