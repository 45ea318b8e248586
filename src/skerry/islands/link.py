"""An island's calls to the syncer. Each is safe to repeat, and is repeated until the island's patience ends."""

import asyncio
import errno
import io
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from skerry.config import IslandsConfig
from skerry.errors import RunError, UsageError
from skerry.islands import tls, wire
from skerry.storage.atomic import if_disk_fails

RequestOptions = dict[str, Any]  # of aiohttp

LEAVE_SECONDS = 10
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 2.0
FATAL_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND, wire.MISMATCH)
REJECTIONS = (wire.OUT_OF_POOL, wire.TOO_LARGE, wire.BAD_PUSH, wire.LAST_ROUND_IS_OVER)


class Rejected(Exception):
    """The syncer has turned a request down, and the island can join again."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


def check(config: IslandsConfig) -> None:
    """Refuse a missing secret, and a URL that would send it unencrypted."""
    wire.token()
    url = urlsplit(config.syncer or "")
    if url.scheme == "http" and wire.needs_tls(url.hostname or "", config.tls):
        raise UsageError(
            f'islands.syncer = "{config.syncer}" would send the token and the weights unencrypted. '
            "Use https://, or on a network that you trust set islands.tls = false."
        )


class Link:
    """The HTTP client of routes.py."""

    def __init__(self, config: IslandsConfig, notice: Callable[[str], None]) -> None:
        secret = wire.token()
        self.lease = 60.0  # the longest that the syncer may be silent in an answer
        self._url = (config.syncer or "").rstrip("/")
        self._patience = config.patience
        self._notice = notice
        self._is_reachable = True
        self._client = aiohttp.ClientSession(headers={"Authorization": f"Bearer {secret}"})
        self._tls: RequestOptions = {}
        if self._url.startswith("https"):
            self._tls = {"ssl": tls.client_context(secret), "server_hostname": tls.SERVER_NAME}

    async def join(self, message: wire.Join) -> wire.Welcome:
        welcome = await self._post("join", message, wire.Welcome)
        self.lease = welcome.lease
        return welcome

    async def beat(self, session: str, message: wire.Beat) -> wire.Status:
        return await self._post(f"{session}/beat", message, wire.Status)

    async def lease_tasks(self, session: str, message: wire.Lease) -> wire.Leased:
        return await self._post(f"{session}/lease", message, wire.Leased)

    async def commit(self, session: str, number: int, message: wire.Commit) -> None:
        await self._post(f"{session}/commit/{number}", message, wire.Done)

    async def upload(self, session: str, path: Path) -> None:
        """Send a push's file in fragments, so that a break costs only one."""
        with path.open("rb") as file:
            while fragment := file.read(wire.FRAGMENT_BYTES):
                await self._put(f"{session}/fragment/{file.tell() - len(fragment)}", fragment)

    async def download(self, session: str, kind: str, round: int, target: Path) -> None:
        """Fetch a round's "change" or "snapshot". After a break it goes on from where it was."""
        with if_disk_fails(target), target.open("wb") as file:

            async def save(response: aiohttp.ClientResponse) -> None:
                async for chunk in response.content.iter_any():
                    file.write(chunk)

            def the_rest() -> RequestOptions:
                return {"headers": {"Range": f"bytes={file.tell()}-"}}

            await self._persist("GET", f"{session}/{kind}/{round}", the_rest, save)

    async def leave(self, session: str, message: wire.Leave) -> str | None:
        """Try once to end the session. Returns why the message did not go out, if it did not."""
        timeout = aiohttp.ClientTimeout(2 * LEAVE_SECONDS, connect=LEAVE_SECONDS)
        try:
            # On a new connection: an old one takes what is written even if nobody is at its end.
            async with aiohttp.ClientSession(headers=self._client.headers, timeout=timeout) as client:
                await client.post(f"{self._url}/{session}/leave", json=message.model_dump(), **self._tls)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            return "syncer_shut_down" if getattr(error, "errno", None) == errno.ECONNREFUSED else "not_written"
        except aiohttp.ClientError, TimeoutError:
            pass  # it was written, whether or not it arrived
        return None

    async def close(self) -> None:
        await self._client.close()

    async def _post[Answer: wire.Message](self, path: str, message: wire.Message, answer: type[Answer]) -> Answer:
        fields = await self._persist("POST", path, lambda: {"json": message.model_dump()}, aiohttp.ClientResponse.json)
        return answer.model_validate(fields)

    async def _put(self, path: str, content: bytes) -> None:
        await self._persist("PUT", path, lambda: {"data": io.BytesIO(content)}, aiohttp.ClientResponse.read)

    async def _persist[Result](
        self,
        method: str,
        path: str,
        make_options: Callable[[], RequestOptions],
        read: Callable[[aiohttp.ClientResponse], Awaitable[Result]],
    ) -> Result:
        """Repeat a request until it is answered. The patience counts from its first failure, however long it ran."""
        clock = asyncio.get_running_loop().time
        pause = FIRST_PAUSE_SECONDS
        failing_since: float | None = None
        while True:
            try:
                return await self._request(method, path, make_options(), read)
            except (aiohttp.ClientError, TimeoutError) as error:
                if isinstance(error, aiohttp.ClientSSLError):
                    self._refuse_if_untrusted(error)
                cause = str(error) or "it does not answer"

            failing_since = failing_since or clock()
            if clock() - failing_since > self._patience:
                raise RunError(f"The syncer at {self._url} could not be reached for {self._patience:g} s: {cause}")
            if self._is_reachable and pause > 0.5:
                self._is_reachable = False
                self._notice(f"The syncer cannot be reached ({cause}). Trying on for up to {self._patience:g} s.")
            await asyncio.sleep(pause)
            pause = min(2 * pause, self.lease / 8, LONGEST_PAUSE_SECONDS)

    async def _request[Result](
        self,
        method: str,
        path: str,
        options: RequestOptions,
        read: Callable[[aiohttp.ClientResponse], Awaitable[Result]],
    ) -> Result:
        # A link that is cut says nothing. An upload has to be through in this time, and a download to keep moving.
        total = max(self._patience, 60) if method == "PUT" else None
        timeout = aiohttp.ClientTimeout(total, sock_connect=self.lease, sock_read=self.lease)
        url = f"{self._url}/{path}"
        async with self._client.request(method, url, timeout=timeout, **options, **self._tls) as response:
            if response.status in FATAL_STATUSES:
                raise UsageError(f"The syncer at {self._url} refused this island: {await response.text():.500}")
            if response.status in REJECTIONS:
                raise Rejected(response.status, await response.text())
            response.raise_for_status()
            result = await read(response)
        self._is_reachable = True
        return result

    def _refuse_if_untrusted(self, error: aiohttp.ClientSSLError) -> None:
        if isinstance(error, aiohttp.ClientConnectorCertificateError) or "WRONG_VERSION" in str(error):
            cause = "It has another SKERRY_TOKEN, does not use TLS, or is no syncer."
            raise UsageError(f"The syncer at {self._url} cannot be trusted. {cause}") from None
