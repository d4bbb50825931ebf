import json
import os

import httpx
import pytest
import torch
from hypothesis import settings

if (
    "PYTEST_XDIST_WORKER" in os.environ
):  # Workers, and the servers that they start, get a core each.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported, which transformers may do.

from benchmarks.random_models import make_tokenizer, save, save_random_gate, tiny_model
from service.bench.process import running_server
from service.engine.deployment import Deployment
from service.engine.engine import Engine
from service.store.gates import load_gate
from tests import scripted
from tests.parts import ROWS, load_pair, sidegate, wait_until

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Long files go early, so that neither worker ends alone. One worker begins with the alignment
    tests, which need none of the kernels that the other is then compiling."""
    early = "small_preset", "alignment/", "training", "faults", "replicas", "swaps", "checkpoints"

    def place(item):
        path = item.nodeid.partition("::")[0]
        return next((n for n, name in enumerate(early) if name in path), len(early))

    items.sort(key=place)


@pytest.fixture(scope="session", autouse=True)
def _scratch_store(tmp_path_factory):
    os.environ["SIDEGATE_STORE"] = str(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Two models that differ in width and tokenizer, and a gate of each design."""
    root = tmp_path_factory.mktemp("tiny")
    save(tiny_model(), root / "content")
    save(tiny_model(seed=1, hidden_size=32), root / "context", make_tokenizer(400))
    pair = load_pair(root / "content", root / "context")
    for design in ("deep", "single"):
        save_random_gate(pair, design, root / design)
    return root


@pytest.fixture(scope="session")
def models(folders):
    return load_pair(folders / "content", folders / "context")


@pytest.fixture(scope="session")
def model_arguments(folders):
    return [f"--content-model={folders / 'content'}", f"--context-model={folders / 'context'}"]


@pytest.fixture
def start(folders, models):
    """Starts engines with both gates, `deep` being the active one."""
    engines = []

    def start(options=None, pair=models):
        gates = {design: load_gate(folders / design) for design in ("single", "deep")}
        for checkpoint in gates.values():
            checkpoint.gate.place(pair.content.placement)
        engines.append(Engine(pair, options))
        engines[-1].deploy(Deployment(pair, gates["deep"], gates.get))
        return engines[-1]

    yield start
    for engine in engines:
        engine.loop.close()


@pytest.fixture
def engine(start):
    return start()


@pytest.fixture(scope="session")
def trained(tmp_path_factory, model_arguments):
    """A gate that `sidegate train` has taught to say one of `WORDS`."""
    root = tmp_path_factory.mktemp("trained")
    (root / "data.csv").write_text("context,content,target\n" + "\n".join(map(",".join, ROWS)))
    done = sidegate(
        "train", root / "data.csv", "--out", root / "gate", "--steps=80", "--json", *model_arguments
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads((root / "gate" / "manifest.json").read_text())
    return root / "gate"


@pytest.fixture(scope="session")
def arguments(tmp_path_factory, folders):
    return scripted.write_models(tmp_path_factory.mktemp("scripted"), folders)


@pytest.fixture(scope="session")
def url(arguments):
    """A server of the scripted model, with a short queue."""
    with running_server(*arguments, "--max-running=4", "--max-waiting=2") as (url, _):
        yield url


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=300) as client:
        yield client
        wait_until(lambda: client.get("/info").json()["load"]["kv_pages_used"] == 0)
