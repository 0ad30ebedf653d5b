"""Run `sageserve serve`: keep the proxy up, and restart the server behind it after a change."""

import asyncio
import contextlib
import os
import shlex
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path

import click
from aiohttp import web

from sageserve.cli import terminal
from sageserve.cli.child import HOST, POLL_SECONDS, Child
from sageserve.cli.model_folder import ModelFolder, open_model, temp_folder
from sageserve.cli.serve.example import ANY_REQUEST, example_request
from sageserve.cli.serve.proxy import make_app
from sageserve.cli.serve.targets import TargetModels
from sageserve.cli.serve.upstream import Upstream
from sageserve.cli.serve.watcher import FileWatcher
from sageserve.config.settings import Settings
from sageserve.errors import SageserveError
from sageserve.system.tasks import in_thread

_LIVENESS_SECONDS = 0.25  # How often a ready server's process is polled.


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
        self._has_banner = False
        self._has_path_advice = False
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
                    self._show_banner(child)
                while not change.done():
                    await asyncio.wait([change], timeout=_LIVENESS_SECONDS)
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
        is_due = self._has_banner and not (self._has_path_advice or self._settings.multi_model)
        if is_due and self._child and (advice := self._child.path_advice(line)):
            self._has_path_advice = True
            terminal.show_warning(advice)

    def _show_banner(self, child: Child) -> None:
        """Print how to call the endpoint, after the first start only."""
        if self._has_banner:
            return
        self._has_banner = True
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
