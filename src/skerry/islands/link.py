"""An island's calls to the syncer. Each is safe to repeat, and is repeated until the island's patience ends."""

import asyncio
import errno
import io
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp

from skerry.config import IslandsConfig
from skerry.errors import RunError, UsageError
from skerry.islands import wire
from skerry.storage.atomic import if_disk_fails

T = TypeVar("T")
LEAVE_SECONDS = 10
NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


class Rejected(Exception):
    """The syncer has turned a request down, and the island can join again."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


def check(config: IslandsConfig) -> None:
    wire.token()
    url = urlsplit(config.syncer or "")
    if url.scheme == "http" and (not wire.is_loopback(url.hostname or "") if config.tls is None else config.tls):
        raise UsageError(
            f'islands.syncer = "{config.syncer}" would send the token and the weights unencrypted. '
            "Use https://, or on a network that you trust set islands.tls = false."
        )


class Link:
    def __init__(self, config: IslandsConfig, notice: Callable[[str], None]) -> None:
        self._url, self._patience, self._notice, secret = (
            (config.syncer or "").rstrip("/"),
            config.patience,
            notice,
            wire.token(),
        )
        self._tls: dict[str, Any] = {}
        if self._url.startswith("https"):
            self._tls = {"ssl": wire.tls(secret, is_server=False), "server_hostname": wire.TLS_NAME}
        self._client = aiohttp.ClientSession(headers={"Authorization": f"Bearer {secret}"})
        self.lease = 60.0  # the longest that the syncer may be silent in an answer
        self._is_reachable = True

    async def post(self, path: str, message: wire.Message) -> Any:
        return await self._persist("POST", path, aiohttp.ClientResponse.json, json=message.model_dump())

    async def upload(self, session: str, path: Path) -> None:
        with path.open("rb") as file:
            while fragment := file.read(wire.FRAGMENT_BYTES):
                where = f"{session}/fragment/{file.tell() - len(fragment)}"
                await self._persist(
                    "PUT", where, aiohttp.ClientResponse.read, lambda f=fragment: {"data": io.BytesIO(f)}
                )

    async def download(self, path: str, target: Path) -> Path:
        """After a break it goes on from where it was."""
        with if_disk_fails(target), target.open("wb") as file:

            async def save(response: aiohttp.ClientResponse) -> None:
                async for chunk in response.content.iter_any():
                    file.write(chunk)

            await self._persist("GET", path, save, lambda: {"headers": {"Range": f"bytes={file.tell()}-"}})
        return target

    async def leave(self, session: str, message: wire.Leave) -> dict[str, Any]:
        """One try. Returns the facts for the tape: it is sent once it is written, whether or not it arrives."""
        timeout = aiohttp.ClientTimeout(2 * LEAVE_SECONDS, connect=LEAVE_SECONDS)
        try:
            # On a new connection: an old one takes what is written even if nobody is at its end.
            async with aiohttp.ClientSession(headers=self._client.headers, timeout=timeout) as client:
                await client.post(f"{self._url}/{session}/leave", json=message.model_dump(), **self._tls)
        except NOT_SENT as error:
            is_gone = getattr(error, "errno", None) == errno.ECONNREFUSED
            return {"sent": False, "not_sent": "syncer_shut_down" if is_gone else "not_written"}
        except (aiohttp.ClientError, TimeoutError):
            pass
        return {"sent": True}

    async def close(self) -> None:
        await self._client.close()

    async def _persist(
        self,
        method: str,
        path: str,
        read: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        varying: Callable[..., dict[str, Any]] = dict,
        **options: Any,
    ) -> T:
        clock, pause, failing_since = asyncio.get_running_loop().time, 0.05, None
        while True:
            # A link that is cut says nothing. An upload has to be through in this time, and a download to keep moving.
            timeout = aiohttp.ClientTimeout(
                max(self._patience, 60) if method == "PUT" else None, sock_connect=self.lease, sock_read=self.lease
            )
            try:
                how = options | varying() | self._tls
                async with self._client.request(method, f"{self._url}/{path}", timeout=timeout, **how) as response:
                    if response.status in (400, 401, 404, 409):
                        raise UsageError(f"The syncer at {self._url} refused this island: {await response.text():.500}")
                    if response.status in (410, 413, 422, 423):
                        raise Rejected(response.status, await response.text())
                    response.raise_for_status()
                    result, self._is_reachable = await read(response), True
                    return result
            except aiohttp.ClientSSLError as error:
                if isinstance(error, aiohttp.ClientConnectorCertificateError) or "WRONG_VERSION" in str(error):
                    cause = "It has another SKERRY_TOKEN, does not use TLS, or is no syncer."
                    raise UsageError(f"The syncer at {self._url} cannot be trusted. {cause}") from None
                cause = str(error)
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = str(error) or "it does not answer"
            failing_since = failing_since or clock()
            if clock() - failing_since > self._patience:
                raise RunError(f"The syncer at {self._url} could not be reached for {self._patience:g} s: {cause}")
            if self._is_reachable and pause > 0.5:
                self._is_reachable = False
                self._notice(f"The syncer cannot be reached ({cause}). Trying on for up to {self._patience:g} s.")
            await asyncio.sleep(pause)
            pause = min(2 * pause, self.lease / 8, 2.0)
