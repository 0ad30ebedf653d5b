"""What a multi-model endpoint counts for files that its models map and have not yet read."""

import contextlib
import re

import pytest
import torch
from safetensors.torch import save_file
from support.endpoint import Endpoint
from support.models import PUPPET, write_model
from support.server import until

pytestmark = pytest.mark.only_on("direct")

MIB = 2**20
BUDGET = 900
NUMPY = "import numpy; kept = numpy.memmap(FILE, mode='r')"
RANDOM_ACCESS = f"{NUMPY}; import mmap; kept.base.madvise(mmap.MADV_RANDOM)"
TORCH = "kept = torch.load(FILE, mmap=True)['weight']"
SAFETENSORS = "import safetensors.torch as s; kept = s.load_file(FILE)['weight']"


@pytest.fixture(scope="module")
def shared_endpoint(tmp_path_factory):
    variables = {"SAGESERVE_MEMORY_LIMIT_MB": BUDGET, "SAGESERVE_ENGINE": "direct"}
    with Endpoint.started(tmp_path_factory.mktemp("mapped"), **variables) as endpoint:
        yield endpoint


@pytest.fixture
def small(shared_endpoint):
    """An empty endpoint with a budget."""
    server = shared_endpoint.server
    yield shared_endpoint
    for model in server.get("/models").json()["models"]:
        server.request("DELETE", f"/models/{model['modelName']}")


def mapping(endpoint, code, files, yaml=""):
    """A model whose script runs `code` for each of the files, and keeps what that maps."""
    lines = [f"FILE = {str(file)!r}\n{code}\nmapped.append(kept)" for file in files]
    script = "\n".join([PUPPET, "mapped = []", *lines])
    return write_model(endpoint.folder(), script, {"model-config.yaml": yaml})


def sparse(file, mib):
    with file.open("wb") as opened:
        opened.truncate(mib * MIB)
    return file


def taken(model):
    line = rf"Loaded '{model.name}' in .*, taking (\d+) MiB"
    return int(until(lambda: re.search(line, model.server.log))[1])


def counted(model):
    return model.metric("sageserve_model_memory_bytes") // MIB


def headroom(endpoint):
    return endpoint.server.metric("sageserve_memory_headroom_bytes") // MIB


@pytest.mark.parametrize("code", [NUMPY, TORCH, SAFETENSORS], ids=["numpy", "torch", "safetensors"])
def test_mapped_weights_count_before_they_are_read_and_not_again(small, tmp_path, code):
    save = save_file if code == SAFETENSORS else torch.save
    save({"weight": torch.ones(100 * MIB // 4)}, tmp_path / "weights")
    empty = headroom(small)
    model = small.load(mapping(small, code, [tmp_path / "weights"]))
    assert 100 <= taken(model) < 150
    assert 100 <= counted(model) < 150
    loaded = headroom(small)
    assert 95 <= empty - loaded < 160
    assert model.run("reply = [float(mapped[0].sum())]").status == 200
    assert abs(headroom(small) - loaded) < 25
    assert model.unload().status == 200
    assert abs(headroom(small) - empty) < 25


def test_a_load_is_refused_if_its_weights_will_not_fit_unless_it_shares_them(small, tmp_path):
    size = int(headroom(small) * 0.55)
    one, other = sparse(tmp_path / "one", size), sparse(tmp_path / "other", size)
    (tmp_path / "link").hardlink_to(one)
    second = mapping(small, NUMPY, [other])
    assert small.load(second).unload().status == 200

    first = small.load(mapping(small, NUMPY, [one], "minWorkers: 2"))
    assert size <= taken(first) < size + 80
    assert small.try_load(mapping(small, NUMPY, [other])).status == 507
    assert "It needs about" in small.try_load(second).message  # It is not even tried again.
    sharer = small.load(mapping(small, NUMPY, [tmp_path / "link"]))
    assert taken(sharer) < 50
    assert first.unload().status == 200
    assert small.try_load(second).status == 507
    assert sharer.unload().status == small.try_load(second).status == 200


@pytest.mark.parametrize(
    ("code", "sizes"), [(NUMPY, [4000]), (NUMPY, [200] * 10), (RANDOM_ACCESS, [300])]
)
def test_a_lookup_table_counts_only_as_far_as_it_is_read(small, tmp_path, code, sizes):
    tables = [sparse(tmp_path / f"table-{n}", size) for n, size in enumerate(sizes)]
    weights = sparse(tmp_path / "weights", 60)
    folder = mapping(small, code, tables)
    with (folder / "code/inference.py").open("a") as script:
        script.write(f"\nweights = numpy.memmap({str(weights)!r}, mode='r')")
    assert 60 <= taken(small.load(folder)) < 110


def test_safetensors_that_can_never_fit_are_no_lookup_table(small, tmp_path):
    size = 2 * BUDGET * MIB
    header = f'{{"weight":{{"dtype":"U8","shape":[{size}],"data_offsets":[0,{size}]}}}}'.encode()
    with (tmp_path / "weights").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    assert small.try_load(mapping(small, SAFETENSORS, [tmp_path / "weights"])).status == 507


def test_a_worker_that_reads_its_files_has_not_grown(small, tmp_path):
    weights = sparse(tmp_path / "weights", 100)
    table = sparse(tmp_path / "table", 4000)
    model = small.load(mapping(small, NUMPY, [weights, table]))
    (worker,) = small.server.workers()
    pages = f"[mapped[0][::4096], mapped[1][: {BUDGET * MIB} : 4096]]"
    assert model.run(f"reply = [int(each.sum()) for each in {pages}]").status == 200
    assert small.server.logged("No worker has grown")
    assert small.server.workers() == [worker]


def test_the_count_follows_a_replaced_worker_and_ends_with_the_mapping(small, tmp_path):
    own_copy = f"FILE += str(os.getpid()); open(FILE, 'wb').truncate({200 * MIB})"
    model = small.load(mapping(small, f"{own_copy}\n{NUMPY}", [tmp_path / "copy"]))
    assert model.run("os._exit(1)").status != 200
    assert model.run("reply = [int(mapped[0][: 10**8 : 8192].sum())]").status == 200
    until(lambda: 200 <= counted(model) < 250)
    assert model.run("mapped[0].base.close(); reply = []").status == 200
    until(lambda: counted(model) < 50)


@pytest.mark.parametrize(
    ("spare", "outcome"), [(300, "now has 2 workers"), (140, "are waiting, but no worker is added")]
)
def test_an_added_worker_needs_room_beside_the_weights_that_it_shares(
    small, tmp_path, spare, outcome
):
    weights = sparse(tmp_path / "weights", int(headroom(small)) - spare)
    code = f"{NUMPY}; own = b'x' * {40 * MIB}"
    model = small.load(mapping(small, code, [weights], "minWorkers: 1\nmaxWorkers: 2"))
    gate = tmp_path / "gate"
    wait = f"wait_for({str(gate)!r})"
    with contextlib.ExitStack() as requests:
        requests.callback(gate.touch)
        for _ in range(4):
            requests.callback(model.send({"run": wait}).close)
        assert small.server.logged(f"'{model.name}' {outcome}")
