"""Play SageMaker's part in a multi-model endpoint: fetch, load and evict target models."""

import asyncio
import contextlib
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import quote

from sageserve.cli import limits
from sageserve.cli.model_folder import place_archive
from sageserve.cli.serve.aws_formats import ServiceError, model_error, validation_error
from sageserve.cli.serve.upstream import Upstream
from sageserve.errors import SageserveError
from sageserve.models.files import by_name, file_error, mirror
from sageserve.system.tasks import in_thread


class TargetModels:
    """The models below the served folder, which are loaded on demand."""

    def __init__(self, folder: Path, upstream: Upstream) -> None:
        self._folder = Path(os.path.abspath(folder))  # Stands in for the S3 prefix.
        self._upstream = upstream
        self._store = Path()
        self._staged: set[Path] = set()
        self._loaded: dict[str, None] = {}  # In order of use, the latest last.
        self._callers: Counter[str] = Counter()
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._load_lock = asyncio.Lock()
        self._staging_lock = asyncio.Lock()

    def reset(self, store: Path) -> None:
        """Forget all models, for a new server that loads from the folder `store`."""
        self._store = store
        self._staged.clear()
        self._loaded.clear()

    def find(self, name: str) -> Path | None:
        """Return a model's path, or None unless it exists below the served folder."""
        model = Path(os.path.normpath(self._folder / name))
        return model if self._folder in model.parents and os.path.exists(model) else None

    async def stage(self, model: Path) -> Path:
        """Put a model in the store, as SageMaker's download would."""
        await self._upstream.wait()
        folder = self._store / quote(str(model.relative_to(self._folder)), safe="")
        async with self._staging_lock:
            if folder not in self._staged:
                await in_thread(_put_in_store, model, folder)
                self._staged.add(folder)
        return folder

    @contextlib.asynccontextmanager
    async def use(self, target: str) -> AsyncIterator[str]:
        """Load a model if need be, and yield its route. It is not evicted during the block."""
        model = self.find(target.lstrip("/"))
        if model is None:
            raise validation_error(
                f"Failed to download model data: there is no {target!r} in {self._folder}. "
                "TargetModel must name a folder or an archive below it."
            )
        name = str(model.relative_to(self._folder))
        self._callers[name] += 1
        try:
            # Ask whether it is loaded, since a 404 to an invocation could be the script's own.
            if name in self._loads or (await self._upstream.ask("GET", _route(name)))[0] == 404:
                await self._wait_for_load(name, model)
            self._loaded[name] = self._loaded.pop(name, None)  # Moves it to the end.
            yield f"{_route(name)}/invoke"
        finally:
            self._callers -= Counter([name])  # Unlike `-= 1`, this drops a count of 0.

    async def _wait_for_load(self, name: str, model: Path) -> None:
        """Wait for a model's load, which all callers share. It goes on if they give up."""
        if name not in self._loads:
            self._loads[name] = asyncio.create_task(self._load(name, model))
            self._loads[name].add_done_callback(lambda _: self._forget_load(name))
        try:
            await asyncio.wait_for(asyncio.shield(self._loads[name]), limits.INVOCATION_SECONDS)
        except asyncio.TimeoutError:
            message = f"The model {name} is still loading. Try again."
            raise ServiceError("ModelNotReadyException", message) from None

    def _forget_load(self, name: str) -> None:
        if not (load := self._loads.pop(name)).cancelled():
            load.exception()  # Keeps asyncio quiet if no caller waits. The server has logged it.

    async def _load(self, name: str, model: Path) -> None:
        """Load a model, and evict others for as long as the server is out of memory."""
        await self._upstream.wait()
        try:
            request = {"model_name": name, "url": str(await self.stage(model))}
        except SageserveError as error:
            raise validation_error(f"Failed to extract the model data archive: {error}") from None
        async with self._load_lock:
            status, body = await self._upstream.ask("POST", "/models", json=request)
            while status == 507 and await self._evict():
                status, body = await self._upstream.ask("POST", "/models", json=request)
            if status not in (200, 409):
                self._staged.discard(Path(request["url"]))  # The next call stages the files anew.
                raise model_error(status, body)
            self._loaded[name] = None

    async def _evict(self) -> bool:
        """Unload the least recently used idle model. Returns False if none is loaded."""
        while self._loaded:
            if idle := next((name for name in self._loaded if not self._callers[name]), None):
                del self._loaded[idle]
                await self._upstream.ask("DELETE", _route(idle))
                return True
            await asyncio.sleep(0.05)
        return False


def _route(name: str) -> str:
    return f"/models/{quote(name, safe='')}"


def _put_in_store(model: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        if model.is_dir():
            # Link each file, since the server refuses a folder that is a link out of its store.
            mirror(by_name(model), folder)
        else:
            place_archive(model, folder)
    except OSError as error:
        raise file_error(f"read {model}", error) from error
