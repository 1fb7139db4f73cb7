import base64
import gc
import gzip
import json
import os
from pathlib import Path

import pytest
from hypothesis import settings
from jaxtyping import install_import_hook

# Before anything imports torch. Each core has a process, and a thread that waits should not spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}

# Before anything imports the networks: from here on, their shape annotations are checked.
install_import_hook(
    ["mlc_lab.models", "mlc_lab.training.objectives", "mlc_lab.training.trainer"],
    "beartype.beartype",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# pytest tests/tasks/test_fuzz.py --hypothesis-profile long
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=8000
)

ROOT = Path(__file__).parents[1]

# No test reads the user's cache, or downloads a split from anywhere but a server of its own.
os.environ["MLC_DATA"] = str(ROOT.parent / "shared" / "data")
os.environ["MLC_DATA_HOST"] = "file:///no-downloads-in-tests"
os.environ["MLC_CACHE"] = str(ROOT / ".pytest_cache" / "mlc-lab")


# Or an eighth of the time would go on searching torch's modules for garbage.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def shared():
    data = ROOT.parent / "shared" / "data"
    if not data.is_dir():
        pytest.skip("The reference data, which this project may not ship, is not beside it.")
    return data


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, tmp_path_factory, monkeypatch):
    """Start each test with no files of its own, and nothing in the cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLC_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def validation():
    from mlc_lab.tasks.datasets import open_split

    return list(open_split(ROOT / "datasets" / "data_algebraic", "val"))


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    from mlc_lab.tasks.datasets import DatasetPlan, generate_dataset

    folder = tmp_path_factory.mktemp("data") / "small"
    generate_dataset(folder, DatasetPlan(seed=5, training_episodes=60, validation_episodes=6))
    return folder


@pytest.fixture(scope="session")
def drawing(small_dataset):
    """Leaves out a small dataset's grammars, which are read much sooner than the benchmark's."""
    from mlc_lab.experiments import Drawing

    return Drawing(training_data=[small_dataset])


TINY_MODELS = {
    "mlc_transformer": {
        "width": 16,
        "heads": 2,
        "encoder_layers": 2,
        "decoder_layers": 1,
        "feedforward_width": 32,
        "dropout": 0.1,
    },
    "mlc_lstm": {"width": 16, "layers": 2, "dropout": 0.1},
    "mlc_relational": {"width": 16, "layers": 2, "head_width": 8, "dropout": 0.1},
    "mlc_recursive": {"width": 16, "layers": 2, "head_width": 8, "step_width": 16, "dropout": 0.1},
    "mlc_decoder": {"width": 16, "layers": 2, "head_width": 8, "dropout": 0.1},
}
TINY_RECIPE = {
    "epochs": 4,
    "episodes_per_epoch": 20,
    "batch_size": 4,
    "held_out_episodes": 3,
    "warmup_episodes": 40,
    "curriculum_episodes": 60,
    "drill_share": 0.3,
    "drill_episodes": [10, 70],
    "plant_heads": False,
    "lookups": False,
    "use_dropout": True,
}


@pytest.fixture
def train_arguments(small_dataset):
    """Arguments for a run of 20 steps that writes `runs/NAME.pt`."""

    def arguments(name="net", model="mlc_transformer", data=None, model_config=None, **recipe):
        configs = {
            "model": TINY_MODELS.get(model, {}) | (model_config or {}),
            "train": TINY_RECIPE | recipe,
            "dataset": {"data_dir": str(small_dataset)} | (data or {}),
        }
        flags = ["--model_name", model, "--dir_model", "runs", "--fn_out_model", f"{name}.pt"]
        for kind, config in configs.items():
            Path(f"{name}.{kind}.json").write_text(json.dumps(config))
            flags += [f"--{kind}_config_file", f"{name}.{kind}.json"]
        return [*flags, "--device", "cpu"]

    return arguments


@pytest.fixture
def two_threads():
    """On one thread every sum has a fixed order, which would hide those that do not."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def packed():
    """Give the failures and the files that a report's page holds."""

    def unpack(page):
        text = Path(page).read_text().partition('id="data">')[2].partition("<")[0]
        return json.loads(gzip.decompress(base64.b64decode(text)))

    return unpack


@pytest.fixture
def refusal(capsys):
    """Run a command that must refuse, and give its one message."""

    def run(main, *arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        errors = capsys.readouterr().err
        assert stop.value.code == 2
        assert errors.count("error:") == 1
        assert "Traceback" not in errors
        return errors[errors.index("error:") :]

    return run
