"""The parts of the `sageserve` command that need no model server."""

import asyncio
import http.client
import json
import re
from types import SimpleNamespace

import click
import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer
from support.mock_hub import mock_hub
from support.models import write_files

from sageserve.cli import terminal
from sageserve.cli.feeder import Feeder
from sageserve.cli.main import main
from sageserve.cli.sample import Response, Sample, send_request
from sageserve.cli.serve.proxy import make_app
from sageserve.cli.serve.upstream import Upstream
from sageserve.cli.serve.watcher import FileWatcher
from sageserve.cli.transform.data_processing import DataProcessing
from sageserve.cli.transform.job_files import plan_files
from sageserve.cli.transform.scoring import Batching, FileOutcome, Scorer
from sageserve.cli.tune.trials import TUNED
from sageserve.config.settings import variables
from sageserve.protocol.frames import WEBSOCKET

# Without one of these, the command does less, or takes its data from another option.
WITHOUT_A_DEFAULT = {"capture", "against", "inputs", "code", "plot", "profile"}


@pytest.mark.parametrize("name", main.commands)
def test_help_gives_each_option_a_sentence_and_its_default(name):
    command = main.commands[name]
    for option in command.params:
        if isinstance(option, click.Option):
            _, text = option.get_help_record(click.Context(command))
            assert re.match(r"\w.{10,}\.($|  \[)", text), text
            assert "](" not in text  # The defaults come from the settings' Markdown.
            is_plain = option.required or option.is_flag or option.multiple
            if not (is_plain or option.name in WITHOUT_A_DEFAULT):
                assert re.search(r"\[default: (?!.*or None\b)", text), text


@pytest.mark.parametrize("option", ["--max-p99-ms", "--budget"])
def test_tune_refuses_a_number_that_nothing_can_meet(tmp_path, option):
    (sample := tmp_path / "sample.json").touch()
    arguments = [str(tmp_path), "-i", str(sample), "--max-p99-ms", "5", option, "nan"]
    with pytest.raises(click.BadParameter, match="must be a finite number"):
        main.commands["tune"].main(arguments, standalone_mode=False)


def test_a_pipe_gets_a_line_for_each_step_even_if_it_is_repeated(capsys):
    with terminal.steps(10) as announce:
        for step in ("a", "b", "b"):
            announce(step)
    assert capsys.readouterr().err == "a\nb\nb\n"


def test_tune_sets_aside_every_variable_that_gives_the_number_of_workers():
    assert {each.name for each in variables().values() if "WORKERS" in each.name} <= set(TUNED)


@pytest.mark.parametrize("status", [429, 503])
def test_a_request_that_a_full_queue_has_refused_is_sent_again(status):
    refusals = [web.Response(status=status, headers={"Retry-After": "1"})]

    async def answer(_):
        return refusals.pop() if refusals else web.Response(text="done")

    async def send():
        (app := web.Application()).router.add_post("/invocations", answer)
        async with TestServer(app) as server:

            def request(method, path, sample, timeout):
                connection = http.client.HTTPConnection(server.host, server.port)
                return send_request(connection, method, path, sample)

            feeder = feeder_for(request)
            return await asyncio.to_thread(feeder.send, Sample(b"1", {}))

    assert asyncio.run(send()).body == b"done"


def feeder_for(request):
    """A feeder whose server is a function, and has logged nothing."""
    config = {"max_workers": 1, "response_timeout": 60, "batch_size": 1, "worker_concurrency": 1}
    child = SimpleNamespace(
        request=request,
        facts=lambda: {"config": config, "load": {"batch_tokens": 0}},
        traceback=lambda _: "",
        with_path_advice=lambda message, _: message,
    )
    return Feeder(child)


def scored(folder, text, status):
    """Score a CSV file against a server that answers every request with one status."""
    data = write_files(folder, {"rows.csv": text}) / "rows.csv"
    (plan,) = plan_files(data, folder / "out", None, None, None, DataProcessing())
    feeder = feeder_for(lambda _, __, sample, timeout: Response(status, "text/csv", sample.body))
    file = FileOutcome(plan)
    Scorer(feeder, Batching(1000, False, None), DataProcessing()).run([file], lambda _: None)
    return file


@pytest.mark.parametrize(("row", "is_advised"), [("id,size", True), ("a7,-1.5e3", False)])
def test_only_a_first_row_with_no_number_is_suspected_of_being_a_header(tmp_path, row, is_advised):
    error = str(scored(tmp_path, f"{row}\nb8,2\n", 400).error)
    assert "rows.csv, line 1:" in error
    assert ("If it is a header" in error) == is_advised


def test_closing_rows_of_empty_cells_are_counted_as_dropped(tmp_path):
    file = scored(tmp_path, "1,2\n,\n3,4\n,\n,\n\n", 200)
    assert (file.status, file.records, file.dropped_rows) == ("written", 3, 2)


def test_the_proxy_passes_on_the_headers_of_a_websockets_handshake():
    name = "X-Amzn-SageMaker-Custom-Attributes"

    async def echo_header(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_str(request.headers.get(name, "missing"))
        await socket.close()
        return socket

    async def first_message():
        (app := web.Application()).router.add_get(WEBSOCKET, echo_header)
        upstream = Upstream()
        async with TestServer(app) as server, TestServer(make_app(upstream, None, 1000)) as proxy:
            upstream.connect(server.port)
            async with (
                ClientSession() as client,
                client.ws_connect(proxy.make_url(WEBSOCKET), headers={name: "vip"}) as socket,
            ):
                message = await socket.receive_str()
        await upstream.close()
        return message

    assert asyncio.run(first_message()) == "vip"


def test_reload_names_a_file_that_it_takes_for_the_models_own_output(tmp_path, capsys):
    async def next_change():
        change = FileWatcher(tmp_path).next_change()
        write_files(tmp_path, {"a-cache.json": "[]", "inference.py": ""})
        return await change

    assert asyncio.run(next_change()) == tmp_path / "inference.py"
    assert capsys.readouterr().err.count("a-cache.json was written as the server started") == 1


LLAMA = {"config.json": json.dumps({"model_type": "llama", "architectures": ["LlamaForCausalLM"]})}


def engine_and_concurrency(capsys, *arguments):
    main.commands["config"].main([*map(str, arguments), "--json"], standalone_mode=False)
    shown = json.loads(capsys.readouterr().out)
    values = {row["variable"]: row["value"] for row in shown["settings"]}
    assert shown["warnings"] == []
    return values["SAGESERVE_ENGINE"], values["SAGESERVE_WORKER_CONCURRENCY"]


def test_config_shows_the_defaults_of_a_language_model_on_the_hub(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    repository = write_files(tmp_path / "files", LLAMA | {"model.safetensors": "weights"})
    with mock_hub({"shop/chat": repository}) as url:
        given = "-e", f"HF_ENDPOINT={url}", "-e", "HF_MODEL_REVISION=main"
        assert engine_and_concurrency(capsys, "shop/chat", *given) == ("direct", 64)
    assert not list(tmp_path.glob("cache/*/snapshots/*"))

    cached = {"refs/main": "c0ffee", "snapshots/c0ffee/config.json": LLAMA["config.json"]}
    write_files(tmp_path / "cache/models--shop--chat", cached)
    offline = "-e", "HF_HUB_OFFLINE=1"
    assert engine_and_concurrency(capsys, "shop/chat", *offline) == ("direct", 64)


def test_config_counts_a_script_in_the_submit_directory(tmp_path, capsys):
    model = write_files(tmp_path / "model", LLAMA)
    code = write_files(tmp_path / "src", {"inference.py": "def predict_fn(data, model): ..."})
    assert engine_and_concurrency(capsys, model) == ("direct", 64)
    submitted = "-e", f"SAGEMAKER_SUBMIT_DIRECTORY={code}"
    assert engine_and_concurrency(capsys, model, *submitted) == ("torchserve", 1)
