"""Run `sageserve serve`: keep the proxy up, and restart the server behind it after a change."""

import asyncio
import contextlib
import math
import os
import re
import shlex
import signal
import time
from collections.abc import Coroutine, Iterator, Mapping
from pathlib import Path
from typing import Any

import click
from aiohttp import web

from sageserve.cli import terminal
from sageserve.cli.child import HOST, POLL_SECONDS, Child
from sageserve.cli.model_folder import FileStates, ModelFolder, file_states, open_model, temp_folder
from sageserve.cli.serve.example import ANY_REQUEST, example_request
from sageserve.cli.serve.proxy import make_app
from sageserve.cli.serve.targets import TargetModels
from sageserve.cli.serve.upstream import Upstream
from sageserve.config.settings import Settings
from sageserve.errors import SageserveError
from sageserve.models.files import is_weights
from sageserve.system.tasks import in_thread

_WATCH_SECONDS = 0.25  # How often the server's process and the model's files are polled.
_MAX_POLLS_PER_WRITE = 40  # A file that never stops changing causes a restart after so many.
_STARTUP_GRACE_SECONDS = 1  # Writes until this long after a start may be the model's own.
_SOURCE_FILE = re.compile(r".*\.(py|ya?ml|mar|tar\.gz|tgz)|requirements.*\.txt")


class LocalEndpoint:
    """A proxy on the user's port, and one server at a time behind it."""

    def __init__(
        self, model: Path, name: str, environ: Mapping[str, str], settings: Settings, reload: bool
    ) -> None:
        self._model = model
        self._name = name  # What the user has called the model.
        self._environ = environ
        self._settings = settings
        self._reload = reload
        self._watcher = FileWatcher(model if reload else None)
        self._address = ""
        self._has_greeted = False
        self._has_advised = False
        self._child: Child | None = None

    async def run(self, port: int) -> None:
        """Serve until SIGINT or SIGTERM."""
        upstream = Upstream()
        targets = TargetModels(self._model, upstream) if self._settings.multi_model else None
        app = make_app(upstream, targets, self._settings.max_request_size)
        # Cancelling a handler hangs up on the server, which then drops the request.
        proxy = web.AppRunner(
            app, handler_cancellation=True, auto_decompress=False, shutdown_timeout=1
        )
        await proxy.setup()
        try:
            await self._listen(proxy, port)
            serving = asyncio.create_task(self._keep_serving(upstream, targets))
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
            with contextlib.suppress(asyncio.CancelledError):
                await serving
        finally:
            await proxy.cleanup()
            await upstream.close()

    async def _listen(self, proxy: web.AppRunner, port: int) -> None:
        try:
            await web.TCPSite(proxy, HOST, port).start()
        except OSError as error:
            raise SageserveError(
                f"Cannot listen on {HOST}:{port}: {os.strerror(error.errno or 0).lower()}. "
                "Choose another port with --port."
            ) from None
        self._address = f"{HOST}:{proxy.addresses[0][1]}"

    async def _keep_serving(self, upstream: Upstream, targets: TargetModels | None) -> None:
        """Start a server after each change. With --reload, a failure waits for the next one."""
        while True:
            change = asyncio.create_task(self._watcher.next_change())
            try:
                await self._serve_until(change, upstream, targets)
            except SageserveError as error:
                if not self._reload:
                    # Leave out the details, which the log has already shown.
                    raise terminal.CommandError(str(error), error.exit_code) from None
                self._watcher.on_start_ended()
                upstream.refuse(f"The server is down until the model is edited. {error}")
                terminal.show_error(f"{error}\nWaiting for a change to {self._model}.")
                await change
                upstream.hold()
            terminal.err.print(f"{change.result()} changed. Restarting.", style="bold")

    async def _serve_until(
        self, change: "asyncio.Task[Path]", upstream: Upstream, targets: TargetModels | None
    ) -> None:
        """Run one server until a file changes. Raises the cause if the server ends first."""
        with contextlib.ExitStack() as stack:
            source = await in_thread(stack.enter_context, self._open(targets))
            child = self._child = stack.enter_context(Child(source, self._environ, self._echo))
            try:
                while not (change.done() or await asyncio.to_thread(child.is_ready)):
                    await asyncio.sleep(POLL_SECONDS)
                if not change.done():
                    upstream.connect(child.port)
                    self._watcher.on_start_ended()
                    self._greet(child)
                while not change.done():
                    await asyncio.wait([change], timeout=_WATCH_SECONDS)
                    if child.has_ended and not change.done():
                        raise child.failure()
                upstream.hold()
            except asyncio.CancelledError:
                upstream.refuse("The server is stopping.")
                raise
            finally:
                # The proxy stays up meanwhile, so that running requests get their answers.
                child.ask_to_stop()
                while not child.has_ended:
                    await asyncio.sleep(POLL_SECONDS)

    @contextlib.contextmanager
    def _open(self, targets: TargetModels | None) -> Iterator[ModelFolder]:
        """Yield the folder to serve. A multi-model server gets an empty store."""
        if targets is None:
            with open_model(self._model) as source:
                yield source
        else:
            with temp_folder() as store:
                targets.reset(store)
                yield ModelFolder(store, self._model.resolve())

    def _echo(self, line: str) -> None:
        """Print a line of the server's log. This runs on the thread that reads the log."""
        if self._child:  # Show the proxy's address in place of the server's private one.
            line = line.replace(f"{HOST}:{self._child.port}", self._address)
        click.echo(line, nl=False)
        # A failed load's error has the path advice. For a failed request, it follows the log line.
        is_due = self._has_greeted and not (self._has_advised or self._settings.multi_model)
        if is_due and self._child and (advice := self._child.path_advice(line)):
            self._has_advised = True
            terminal.show_warning(advice)

    def _greet(self, child: Child) -> None:
        """Print how to call the endpoint, after the first start only."""
        if self._has_greeted:
            return
        self._has_greeted = True
        url = f"http://{self._address}"
        if self._settings.multi_model:
            names = sorted(path.name for path in self._model.glob("[!.]*"))
            header = f"X-Amzn-SageMaker-Target-Model: {names[0] if names else 'NAME'}"
            example, target = ANY_REQUEST, [f"{url}/endpoints/local/invocations", "-H", header]
        else:
            example, target = example_request(child.facts()), [f"{url}/invocations"]
        name = terminal.printable(self._name)
        command = terminal.printable(shlex.join(["curl", *target, *example.arguments]))
        terminal.out.print(f"\nServing {name} on {url} until Ctrl-C.", style="bold green")
        click.echo(
            f"{example.invitation}\n"
            f"  {command}\n"
            f'  boto3.client("sagemaker-runtime", endpoint_url="{url}")\n'
        )


class FileWatcher:
    """Notices changes to a model's files, by polling, which works on every kind of mount.

    With no model, it never reports a change.
    """

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._started_at = math.inf
        self._changed_in_start: set[Path] = set()  # Data files changed during the last start.

    def on_start_ended(self) -> None:
        """Note that the server's start has ended, whether it succeeded or failed."""
        self._started_at = time.monotonic()

    def next_change(self) -> Coroutine[Any, Any, Path]:
        """Poll the files now, and return a coroutine that gives the first one to change."""
        self._started_at = math.inf
        return self._wait_for_change(self._poll())

    async def _wait_for_change(self, before: FileStates) -> Path:
        """Wait until a file has changed and its writing has stopped.

        A model that writes files as it loads must not restart the server for ever. A data file
        that changes during a start is therefore ignored if it is new, or if it also changed during
        the start before.
        """
        self_written, self._changed_in_start = self._changed_in_start, set()
        last, polls = before, 0
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            now = await asyncio.to_thread(self._poll)
            changed = {path for path, _ in now.items() ^ before.items()}
            if time.monotonic() < self._started_at + _STARTUP_GRACE_SECONDS:
                data = {p for p in changed if not (is_weights(p) or _SOURCE_FILE.fullmatch(p.name))}
                self._changed_in_start |= data
                ignored = {path for path in data if path in self_written or path not in before}
                self_written |= ignored
                changed -= ignored
                before = {path: state for path, state in before.items() if path not in ignored}
                before |= {path: now[path] for path in ignored & now.keys()}
            polls = polls + 1 if changed else 0
            is_settled = all(now.get(path) == last.get(path) for path in changed)
            if changed and (is_settled or polls > _MAX_POLLS_PER_WRITE):
                return min(changed)
            last = now

    def _poll(self) -> FileStates:
        """Read the files' states, leaving out logs and editors' swap and backup files."""
        files: FileStates = {}
        with contextlib.suppress(SageserveError):  # A folder may vanish as it is read.
            files = file_states(self._model) if self._model else {}
        endings = (".log", ".swp", ".swx", "~")
        return {path: state for path, state in files.items() if not path.name.endswith(endings)}
