from pathlib import Path
from random import Random

import pandas as pd
import pytest
from mlc_lab.scripts.audit import main as audit

import mlc_lab
from mlc_lab import UserError
from mlc_lab.experiments.audit import audit_split
from mlc_lab.tasks.pairs.fixed_splits import FixedSplit, load_fixed_split
from mlc_lab.tasks.pairs.pair_files import Item

CASES = Path(__file__).parents[1] / "cases"


def values(table):
    return table.set_index("measure").value.to_dict()


def test_a_case_worked_out_by_hand(capsys, refusal):
    Path("train.csv").write_text("input,output\na b,X\nb c,X Y\n")
    Path("test.csv").write_text("input,output\na b,Y\na b c,X\nc d,X a Y\nb c,X Y\n")
    audit(["--train=train.csv", "--test=test.csv", "--out-dir=out"])
    assert "runs of two and three input tokens" in capsys.readouterr().out
    # Of 7 and 16 tokens, the shared ones are a, b, c, X and Y.
    atoms = sum((p * q / 7 / 16) ** 0.5 for p, q in [(1, 2), (2, 3), (1, 3), (2, 3), (1, 3)])
    expected = {
        **{"leaked_items": 2, "unseen_tokens": 2, "longer_inputs": 0.25, "longer_outputs": 0.25},
        **{"deeper": float("nan"), "new_compounds": 0.5, "atom_divergence": 1 - atoms},
        "compound_divergence": 1 - 2 * (1 / 2) ** 0.1 * (2 / 6) ** 0.9,
        "grammar_accuracy": 0,
    }
    for table in (pd.read_csv("out/audit.csv"), mlc_lab.audit("train.csv", "test.csv")):
        assert values(table) == pytest.approx(expected, abs=1e-6, nan_ok=True)
    items = pd.read_csv("out/audit_items.csv", keep_default_na=False)
    assert [*items.new_compounds] == ["", "a b c", "c d", ""]
    assert [*items.unseen_tokens] == ["", "", "a d", ""]
    assert [*items.leaked] == [1, 0, 0, 1]
    Path("test.csv").rename("audit.csv")
    assert "overwrite" in refusal(audit, "--train=train.csv", "--test=audit.csv", "--out-dir=.")


def test_the_length_split_is_new_in_its_outputs_alone():
    found = values(audit_split(load_fixed_split("length", None)).measures)
    assert (found["longer_outputs"], found["longer_inputs"], found["leaked_items"]) == (1, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mcd1", "mcd2", "mcd3"])
def test_an_mcd_split_stands_apart_from_a_random_one_of_its_commands(shared, name):
    split = load_fixed_split(name, shared)
    pairs = Random(0).sample(split.pairs, len(split.pairs))
    shuffled = FixedSplit("own", pairs[1045:], [*map(Item, pairs[:1045])])
    mcd, random = (values(audit_split(own).measures) for own in (split, shuffled))
    assert mcd["compound_divergence"] > 0.1 > 0.01 > random["compound_divergence"]
    assert mcd["new_compounds"] > 0.5
    assert random["new_compounds"] == 0


@pytest.mark.slow
def test_cogs_is_deeper_only_in_its_recursive_cases(shared):
    split = load_fixed_split("cogs", shared)
    items = audit_split(FixedSplit("cogs", split.train[::5], split.test[::20])).items
    assert {*items[items.deeper].case} == {"cp_recursion", "pp_recursion"}


def audited(case, **options):
    train, test = (min((CASES / case).glob(f"{part}.*")) for part in ("train", "test"))
    measures = values(mlc_lab.audit(train, test, out_dir="out", **options))
    return measures, pd.read_csv("out/audit_items.csv", keep_default_na=False)


@pytest.mark.parametrize(
    ("case", "outputs"),
    [
        ("parquet_pairs", ["POUR POUR", "STIR POUR POUR", "STIR POUR"]),
        ("nested_translation_jsonl", ["POUR POUR", "STIR POUR POUR", "STIR POUR"]),
        ("other_separator", ["POUR POUR;", "STIR POUR POUR;", "STIR POUR;"]),
        ("parallel_files_other_names", ["de kip slaapt", "een kip eet"]),
        ("letter_case_rewrites_test_pairs", ["SEARCH Harbour", "LIST Kites"]),
        (
            "line_breaks_in_csv_cells",
            [f"ASK {{ ?p shop:{what} . ?p a shop:Baker }}" for what in ("sells B2", "buys B1")],
        ),
    ],
)
def test_pairs_as_people_publish_them(case, outputs):
    _, items = audited(case)
    assert [*items.output] == outputs
    if "letter_case" in case:
        assert [*items.loc[0, ["input", "unseen_tokens"]]] == ["find notes on Harbour", "Harbour"]
    else:
        assert {*items.unseen_tokens} == {""}


def test_lists_in_csv_cells_are_refused():
    with pytest.raises(UserError, match="might be a list of tokens"):
        audited("lists_in_csv_cells")


def test_unspaced_logical_forms_get_no_lengths_until_they_are_split(caplog):
    whole, _ = audited("unspaced_logical_forms")
    assert pd.isna([whole["unseen_tokens"], whole["longer_outputs"]]).all()
    assert "--split-brackets" in caplog.text
    split, _ = audited("unspaced_logical_forms", split_brackets=True)
    assert (split["unseen_tokens"], split["longer_outputs"]) == (0, 1)


def test_an_item_without_a_tree_is_new_and_counts_among_the_items():
    Path("train.csv").write_text("input,output\na,f ( x )\nb,g ( y )\n")
    Path("test.csv").write_text("input,output\nc,f ( f ( x ) )\nd,f ( x\ne,g ( y )\nf,) y\n")
    found = values(mlc_lab.audit("train.csv", "test.csv"))
    assert (found["deeper"], found["new_compounds"]) == (0.25, 0.75)
