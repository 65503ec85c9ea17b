"""The asyncio API. Each method takes the arguments of its synchronous counterpart."""

import asyncio
import copy
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any, Self, cast

from numpy.typing import ArrayLike

from amserve.api import frames, inputs, messages, results
from amserve.api.inputs import Durations, Identifiers, Payloads, TrainArguments, Where
from amserve.api.messages import Identifier
from amserve.api.paths import StrPath, resolve_user_path
from amserve.api.results import Entry, Recall
from amserve.api.scalars import to_flag
from amserve.client import sync
from amserve.client.blocking_backend import BlockingBackend
from amserve.client.channel_base import DEFAULT_STREAM_WINDOW, ChannelBase
from amserve.transport.factory import AsyncConnection, open_async_connection

__all__ = ["Channel", "Database", "connect"]

type AnyIterable[T] = Iterable[T] | AsyncIterable[T]


class Scan:
    """The entries of a scope: `async for` reads them by page, and `await` returns a list."""

    def __init__(self, backend: AsyncConnection, request: messages.ScanRequest) -> None:
        self._backend, self._request = backend, request

    async def __aiter__(self) -> AsyncIterator[Entry]:
        request = copy.copy(self._request)
        response = await self._backend.execute(messages.InfoRequest(request.channel))
        request.channel = response.info["name"]  # a cursor is valid in one channel only
        while True:
            page = await self._backend.execute(request)
            for entry in results.build_entries(page):
                yield entry
            if not page.cursor:
                return
            request.cursor = page.cursor

    def __await__(self) -> Generator[Any, None, list[Entry]]:
        async def collect_entries() -> list[Entry]:
            return [entry async for entry in self]

        return collect_entries().__await__()


class Channel(ChannelBase[AsyncConnection]):
    """Asynchronous `amserve.Channel`. Tasks may share it. Awaiting it checks that it exists."""

    async def store(
        self,
        keys: ArrayLike,
        values: ArrayLike | None = None,
        labels: Identifiers | None = None,
        payloads: Payloads | None = None,
        ids: Identifiers | None = None,
        ttl: Durations | None = None,
        *,
        scope: Identifier | None = None,
        metadata: Any = None,
        **unknown: Any,
    ) -> Any:
        if frames.needs_alignment(keys) or frames.has_column_names(values):
            keys, values = frames.align_columns(await self.info(), keys, values)
        request, is_single = inputs.build_store_request(
            self.name, keys, values, labels, payloads, ids, ttl, scope, metadata, unknown
        )
        return self._complete_store(request, await self._backend.execute(request), is_single)

    async def train(
        self,
        keys: ArrayLike,
        values: ArrayLike | None = None,
        labels: Identifiers | None = None,
        weights: ArrayLike | None = None,
        errors: bool = False,
        **unknown: Any,
    ) -> Any:
        if frames.needs_alignment(keys) or frames.has_column_names(values):
            keys, values = frames.align_columns(await self.info(), keys, values)
        request, is_single = inputs.build_train_request(
            self.name, keys, values, labels, weights, errors, unknown
        )
        return self._complete_train(request, await self._backend.execute(request), is_single)

    async def recall(
        self,
        cues: ArrayLike,
        k: int | None = None,
        min_score: float | None = None,
        *,
        scope: Identifier | None = None,
        where: Where | None = None,
        max_staleness: float | None = None,
        **options: Any,
    ) -> Recall:
        if frames.needs_alignment(cues):
            cues, _ = frames.align_columns(await self.info(), cues)
        request, is_single = inputs.build_recall_request(
            self.name, cues, k, min_score, scope, where, max_staleness, options
        )
        return results.build_recall_result(await self._backend.execute(request), is_single, k)

    async def recall_stream(
        self,
        cues: AnyIterable[ArrayLike],
        k: int | None = None,
        min_score: float | None = None,
        *,
        scope: Identifier | None = None,
        where: Where | None = None,
        max_staleness: float | None = None,
        window: int = DEFAULT_STREAM_WINDOW,
        **options: Any,
    ) -> AsyncIterator[Recall]:
        """Yield each result as soon as it arrives, even while `cues` is blocked."""
        pending: asyncio.Queue[tuple[asyncio.Task[Any], bool] | None] = asyncio.Queue()
        window_slots = asyncio.Semaphore(max(window, 1))

        async def submit_requests() -> None:
            try:
                async for item in _iterate_async(cues):
                    if frames.needs_alignment(item):
                        item, _ = frames.align_columns(await self.info(), item)
                    request, is_single = self._build_stream_request(
                        item, k, min_score, scope, where, max_staleness, options
                    )
                    await window_slots.acquire()
                    task = asyncio.create_task(self._backend.execute(request))
                    pending.put_nowait((task, is_single))
            finally:
                pending.put_nowait(None)

        producer = asyncio.create_task(submit_requests())
        try:
            while submitted := await pending.get():
                task, is_single = submitted
                yield results.build_recall_result(await task, is_single, k)
                window_slots.release()
            await producer
        finally:
            remaining = [pending.get_nowait() for _ in range(pending.qsize())]
            tasks = [producer, *(item[0] for item in remaining if item)]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def train_stream(
        self, batches: AnyIterable[TrainArguments], errors: bool = False
    ) -> AsyncIterator[Any]:
        async for batch in _iterate_async(batches):
            yield await self.train(**inputs.to_train_keywords(batch, errors))

    async def get(self, ids: Identifiers, *, scope: Identifier | None = None) -> Any:
        request = self._build_get_request(ids, scope)
        response = await self._backend.execute(request)
        return results.build_get_result(response, request.ids, inputs.is_scalar(ids))

    async def delete(
        self,
        ids: Identifiers | None = None,
        *,
        scope: Identifier | None = None,
        where: Where | None = None,
        all_scopes: bool = False,
    ) -> int:
        request = inputs.build_delete_request(self.name, ids, scope, where, all_scopes)
        return (await self._write(request)).deleted

    async def update(
        self,
        ids: Identifiers,
        labels: Identifiers | None = None,
        payloads: Payloads | None = None,
        metadata: Any = None,
        ttl: Durations | None = None,
        *,
        scope: Identifier | None = None,
    ) -> int:
        request = inputs.build_update_request(
            self.name, ids, labels, payloads, metadata, ttl, scope
        )
        return (await self._write(request)).updated

    async def drop_scope(self, scope: Identifier | None) -> int:
        request = messages.DropScopeRequest(self.name, inputs.to_scope(scope))
        return (await self._write(request)).deleted

    async def drop_label(self, label: Identifier) -> int:
        return (await self._write(self._build_drop_label_request(label))).deleted

    async def rename_label(self, old: Identifier, new: Identifier) -> None:
        await self._write(self._build_rename_request(old, new))

    async def configure(self, *, scope: Identifier | None = None, **options: Any) -> None:
        await self._write(inputs.build_configure_request(self.name, options, scope))

    async def calibrate(
        self,
        cues: ArrayLike,
        labels: Identifiers | None = None,
        ids: Identifiers | None = None,
        max_error: float = messages.DEFAULT_MAX_ERROR,
        *,
        scope: Identifier | None = None,
    ) -> float:
        if frames.needs_alignment(cues):
            cues, _ = frames.align_columns(await self.info(), cues)
        request = inputs.build_calibrate_request(self.name, cues, labels, ids, max_error, scope)
        return cast("float", (await self._write(request)).min_score)

    async def list_scopes(self) -> dict[Identifier | None, int]:
        response = await self._backend.execute(messages.ListScopesRequest(self.name))
        return dict(zip(response.scopes, response.counts, strict=True))

    def scan(
        self,
        *,
        scope: Identifier | None = None,
        where: Where | None = None,
        all_scopes: bool = False,
    ) -> Scan:
        return Scan(
            self._backend, self._build_selection(messages.ScanRequest, scope, where, all_scopes)
        )

    async def count(
        self,
        *,
        scope: Identifier | None = None,
        where: Where | None = None,
        all_scopes: bool = False,
    ) -> int:
        request = self._build_selection(messages.CountRequest, scope, where, all_scopes)
        return int((await self._backend.execute(request)).count)

    async def info(self, *, scope: Identifier | None = None) -> dict[str, Any]:
        request = messages.InfoRequest(self.name, inputs.to_scope(scope))
        return dict((await self._backend.execute(request)).info)

    async def checkpoint(self) -> None:
        await self._backend.execute(messages.CheckpointRequest(self.name))

    async def snapshot(self, path: StrPath, include_training_rows: bool = False) -> None:
        has_rows = to_flag(include_training_rows, "include_training_rows")
        with resolve_user_path(path) as resolved_path:
            await self._backend.snapshot(self.name, resolved_path, has_rows)

    async def _write(self, request: messages.MutationRequest) -> messages.WriteResponse:
        return self._complete_write(await self._backend.execute(request))

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self.info().__await__()
        return self


class Database:
    """Asynchronous `amserve.Database`. `db[name]` sends no request until it is awaited."""

    def __init__(self, backend: AsyncConnection) -> None:
        self._backend = backend

    async def create(
        self,
        name: str,
        kind: str | None = None,
        *,
        preset: str | None = None,
        exist_ok: bool = False,
        **options: Any,
    ) -> Channel:
        request = inputs.build_create_request(name, kind, preset, exist_ok, options)
        return Channel(self._backend, name, (await self._backend.execute(request)).position)

    async def restore(self, name: str, path: StrPath, replace: bool = False) -> Channel:
        request = messages.RestoreRequest(name, bool(replace))
        with resolve_user_path(path) as resolved_path:
            response = await self._backend.restore(request, resolved_path)
        return Channel(self._backend, name, response.position)

    async def drop(self, name: str) -> None:
        await self._backend.execute(messages.DropRequest(name))

    async def channels(self) -> list[str]:
        return await self._run_blocking(sync.Database.channels)

    async def set_alias(self, alias: str, name: str) -> None:
        await self._run_blocking(sync.Database.set_alias, alias, name)

    async def drop_alias(self, alias: str) -> None:
        await self._backend.execute(messages.DropAliasRequest(alias))

    async def list_aliases(self) -> dict[str, str]:
        return await self._run_blocking(sync.Database.list_aliases)

    async def backup(self, directory: StrPath) -> list[str]:
        return await self._run_blocking(sync.Database.backup, directory)

    async def restore_backup(self, directory: StrPath, replace: bool = False) -> list[str]:
        return await self._run_blocking(sync.Database.restore_backup, directory, replace)

    async def close(self) -> None:
        await self._backend.close()

    async def _run_blocking[T](self, method: Callable[..., T], *arguments: Any) -> T:
        """Return the result of a method of the synchronous `Database` that makes several calls."""
        backend = BlockingBackend(self._backend)
        return await backend.run_in_thread(partial(method, sync.Database(backend), *arguments))

    def __getitem__(self, name: str) -> Channel:
        return Channel(self._backend, name)

    __iter__ = None  # otherwise `in` would call __getitem__ with 0, 1, 2... without end

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def connect(address: str | Sequence[str] = "localhost:50051", **settings: Any) -> Database:
    """Connect to a server or a cluster. The arguments are those of `amserve.connect`."""
    return Database(await open_async_connection(address, settings))


async def _iterate_async[T](items: AnyIterable[T]) -> AsyncIterator[T]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
