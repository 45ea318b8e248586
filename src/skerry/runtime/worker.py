"""The child's side of a `ProcessHost`: builds the guest, then answers calls until the parent goes."""

import os
import pickle
import queue
import signal
import struct
import sys
import threading
import traceback
from typing import Any, BinaryIO

from skerry.errors import SkerryError

HEADER = struct.Struct("!Q")


def _listen(pipe: BinaryIO, requests: "queue.SimpleQueue[bytes]") -> None:
    while len(header := pipe.read(HEADER.size)) == HEADER.size:
        requests.put(pipe.read(*HEADER.unpack(header)))
    # The parent is gone, perhaps by `kill -9`. This ends a busy guest and its children too.
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    # The pipes move aside, so that what the guest prints or reads cannot corrupt them.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    # A cluster sends SIGTERM to every process of a job, and the parent still needs this one while it saves.
    signal.signal(signal.SIGTERM, lambda *_: None)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(incoming, requests), daemon=True).start()
    guest: Any = None
    while True:
        try:
            target, args = pickle.loads(requests.get())
            if guest is None:
                guest, result = target(*args), None
            else:
                result = getattr(guest, target)(*args)
            reply = pickle.dumps((result, None))
        except SkerryError as error:
            reply = pickle.dumps((None, error))
        except BaseException:
            reply = pickle.dumps((None, traceback.format_exc()))
        outgoing.writelines([HEADER.pack(len(reply)), reply])
        outgoing.flush()


if __name__ == "__main__":
    main()
