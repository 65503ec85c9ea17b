"""A blocking wrapper of the async API, so that one test suite covers both clients."""

import asyncio
import inspect
import threading

import amserve.aio


class BlockingAdapter:
    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    @classmethod
    def connect(cls, address, **settings):
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return cls(None, loop)._resolve_result(amserve.aio.connect(address, **settings))

    def __getattr__(self, name):
        attribute = getattr(self._target, name)
        if not callable(attribute):
            return attribute
        return lambda *arguments, **keywords: self._resolve_result(
            attribute(*arguments, **keywords)
        )

    def __getitem__(self, name):
        return self._resolve_result(self._target[name])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _resolve_result(self, result):
        if hasattr(result, "__aiter__"):
            return self._iterate_blocking(aiter(result))
        if inspect.isawaitable(result):
            result = self._run_on_loop(result)
        if isinstance(result, amserve.aio.Database | amserve.aio.Channel):
            return BlockingAdapter(result, self._loop)
        return result

    def _iterate_blocking(self, items):
        while (item := self._run_on_loop(anext(items, self))) is not self:
            yield item

    def _run_on_loop(self, awaitable):
        async def await_result():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(await_result(), self._loop).result()
