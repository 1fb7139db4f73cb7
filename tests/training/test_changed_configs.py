"""--set, and configs that extend others."""

import json
from pathlib import Path

import pytest
from mlc_lab.scripts.train import main

from mlc_lab import UserError
from mlc_lab.models.checkpoints import read_checkpoint
from mlc_lab.studies.study import read_study
from mlc_lab.training.plan import make_plan


def write(name, **values):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(values))
    return name


def test_set_and_extends_give_one_plan_and_change_nothing_else():
    write("mine/base.json", extends="train_config.json", epochs=2, betas=[0.5, 0.6])
    extended = make_plan(
        train_config_file=write("mine/train.json", extends="base.json", epochs=3),
        model_config_file=write("model.json", extends="MLC_TRANSFORMER_config", heads=4),
    )
    changed = make_plan(changes={"epochs": 3, "train.betas": [0.5, 0.6], "heads": 4})
    assert extended.identity() == changed.identity()
    assert changed.train == make_plan().train.model_copy(update={"epochs": 3, "betas": (0.5, 0.6)})
    assert changed.model == make_plan().model.model_copy(update={"heads": 4})


def test_a_nested_key_keeps_its_neighbours():
    recipe = {"train_config_file": "train_config_grpo.json", "init_from": "lstm"}
    usual, changed = make_plan(**recipe), make_plan(**recipe, changes={"grpo.group_size": 3})
    assert changed.train.grpo == usual.train.grpo.model_copy(update={"group_size": 3})
    _, study = read_study(write("study.json", extends="studies/ladder.json", episodes=7))
    assert (study.episodes, study.arms) == (7, read_study("ladder")[1].arms)


def test_the_checkpoint_records_what_was_set_and_resuming_needs_it_again(refusal, root):
    flags = ["--model_name=mlc_lstm", "--max-steps=1", "--dir_model=out", "--resume", "--set"]
    flags += [f"data_dir={root}/tests/formats/1.0.0/dataset", "held_out_episodes=1"]
    flags += ["width=8", "episodes_per_epoch=8", "curriculum_episodes=0", "warmup_episodes=0"]
    main([*flags, "batch_size=2", "learning_rate=1e-4"])
    assert read_checkpoint(Path("out/net.pt")).training["train_config"]["learning_rate"] == 1e-4
    assert "learning_rate was 0.0001" in refusal(main, *flags, "batch_size=2")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"changes": {"epoch": 2}}, "epochs"),
        ({"changes": {"model.epochs": 2}}, "No config has the key"),
        ({"changes": {"epochs": "many"}}, "with --set: 'epochs' is 'many'"),
        ({"changes": {"width": 7}}, "width"),
        ({"changes": {"dropout": 0.2}}, "use_dropout=true"),
        ({"train_config_file": "loop.json"}, "leads back"),
        ({"train_config_file": "lost.json"}, "extends in lost.json.*no config file"),
        ({"train_config_file": "two.json"}, "one config file"),
    ],
)
def test_a_mistake_is_named(arguments, said):
    write("loop.json", extends=write("other.json", extends="loop.json"))
    write("lost.json", extends="nowhere.json")
    write("two.json", extends=["a", "b"])
    with pytest.raises(UserError, match=said):
        make_plan(**arguments)
