"""A TCP link on loopback that is slow, late and can be cut."""

import asyncio
import contextlib
import math
import threading


class SlowLink:
    """`rate` is bytes a second in each direction, for all connections together. `delay` is one way."""

    def __init__(self, port: int, rate: float = math.inf, delay: float = 0.0) -> None:
        self._port, self._rate, self._delay, self._free_at = port, rate, delay, [0.0, 0.0]
        self.bytes, self.is_cut = 0, False
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._server.close)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port, limit=2**18)
            with contextlib.closing(far_writer):
                await asyncio.gather(self._carry(reader, far_writer, 0), self._carry(far_reader, writer, 1))

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, direction: int) -> None:
        clock, is_lost = self._loop.time, False
        while chunk := await reader.read(2**18):
            # A cut link swallows bytes without a word, and a connection that has lost some is of no more use.
            if is_lost := is_lost or self.is_cut:
                continue
            self.bytes += len(chunk)
            self._free_at[direction] = due = max(self._free_at[direction], clock()) + len(chunk) / self._rate
            self._loop.call_at(due + self._delay, lambda late=chunk: writer.is_closing() or writer.write(late))
            await asyncio.sleep(due - clock())
        await asyncio.sleep(self._delay + 0.01)
        writer.close()
