"""Seeded. With other seeds, a test of "no leak" or "no difference" would fail about once in 100."""

import copy
import shlex
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.nn.functional import cross_entropy

from fldp_audit import Refusal, attack
from fldp_audit.external import shift
from fldp_audit.external.overlap import overlap_of
from fldp_audit.findings import AttributeFinding, MembershipFinding, ReconstructionFinding

WARDS = ["heart", "lung", "<b>x</b>"]
SOURCE = f"""
import numpy as np
from torch import nn

def net():
    return nn.Sequential(nn.Linear(15, 160), nn.ReLU(), nn.Linear(160, 2))

def inputs(rows):
    wards = [rows["ward"] == each for each in {WARDS}]
    return np.column_stack([(rows["age"] - 50) / 20, *wards, rows.filter(like="lab")])
"""
own = {}
exec(SOURCE, own)


def patients(count, seed):
    """The label is a coin, so a model can only fit it by heart."""
    random = np.random.default_rng(seed)
    columns = {"age": random.integers(20, 80, count), "ward": random.choice(WARDS, count)}
    columns |= {f"lab{at}": random.normal(size=count).round(3) for at in range(11)}
    return pd.DataFrame(columns | {"ill": random.choice(["no", "yes"], count)})


def tensors(rows):
    return torch.tensor(own["inputs"](rows)).float(), torch.tensor(
        rows.ill.eq("yes").tolist()
    ).long()


def trained(model, x, y, steps, rate=0.5, loss=cross_entropy):
    for _ in range(steps):
        model.zero_grad()
        loss(model(x), y).backward()
        for each in model.parameters():
            each.data -= rate * each.grad
    return model.eval()


MEMBERS, OTHERS = patients(120, 0), patients(120, 1)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return trained(own["net"](), *tensors(MEMBERS), 200)


def attacked(model, members=MEMBERS, others=OTHERS, **options):
    usual = {"label": "ill", "preprocess": own["inputs"], "shadows": 0}
    return attack(model, members, others, **usual | options)


@pytest.fixture(autouse=True)
def few_trees(monkeypatch):
    monkeypatch.setattr(shift, "_TREES", 4)


def save_update(folder, rows, *, noise=0.0, sent="weights"):
    torch.manual_seed(len(rows))
    model = own["net"]()
    before = copy.deepcopy(model.state_dict())
    after = trained(model, *tensors(rows), 1).state_dict()
    after = {name: each + noise * torch.randn_like(each) for name, each in after.items()}
    if sent == "gradient":
        after = {name: before[name] - each for name, each in after.items()}
    folder.mkdir(parents=True)
    save_file(before, folder / "received.safetensors")
    save_file(after, folder / "sent.safetensors")


def test_the_command_finds_what_a_model_learned_by_heart(model, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(SOURCE)
    save_file({f"_module.{k}": v for k, v in model.state_dict().items()}, "opacus.safetensors")
    MEMBERS.to_csv("in.csv", index=False)
    OTHERS[OTHERS.columns[::-1]].to_csv("out.csv", index=False)
    save_update(tmp_path / "updates/north/1", MEMBERS[:5])
    command = shlex.split(
        "attack opacus.safetensors --model own.py:net --preprocess own.py:inputs --label ill"
        " --members in.csv --non-members out.csv"
    )
    options = ["--sensitive", "ILL", "--epsilon", 0.1, "--delta", 1e-5, "--shadows", 4]
    found = cli(*command, *options, "--json").values
    assert (found["outcome"], found["exceeds_claim"], found["warnings"]) == ("leak", True, [])
    by_name = {each["attack"]: each for each in found["findings"]}
    assert min(by_name[name]["auc"] for name in ("loss", "lira", "rmia")) > 0.65
    assert by_name["loss"]["membership"]["rates"][0]["allowed"] == pytest.approx(0.01106, abs=1e-5)
    assert by_name["attribute"]["success"] > 0.9 > 0.65 > by_name["attribute"]["baseline"]
    assert not any(each["violation"] or each["epsilon_lower_bound"] for each in found["findings"])

    shown = cli(*command, "--shadows", 0, "--updates", "updates", "--out", "a.html").stdout
    assert "inputs for 5 rows came back exactly" in shown
    page = (tmp_path / "a.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert "<b>" not in page
    assert "held out at random" not in page
    assert (tmp_path / "a.html").stat().st_mode & 0o077 == 0


def test_a_model_of_other_people_is_no_leak_and_no_assurance(model):
    before = copy.deepcopy(model.state_dict())
    found = attacked(model, patients(120, 2), sensitive="ward")
    assert (found.outcome, found.fit.is_poor, found.shift.tables_differ) == (
        "inconclusive",
        True,
        False,
    )
    assert found.of_family(AttributeFinding)[0].is_chance
    assert all(each.equal(before[name]) for name, each in model.state_dict().items())


def test_tables_that_differ_make_a_strong_attack_inconclusive(model):
    found = attacked(model, others=OTHERS.assign(age=OTHERS.age + 20), epsilon=0.1, delta=0)
    assert found.findings[0].auc > 0.65
    assert (found.outcome, found.shift.columns, found.exceeds_claim) == (
        "inconclusive",
        ["age"],
        False,
    )
    assert "They differ in age." in found.warnings[0]


def test_the_test_of_the_tables_keeps_its_rate_and_sees_a_joint_difference(monkeypatch):
    """At a rate of 20%, 60 honest splits give over 22 alarms with a chance below 0.001."""
    random, is_member = np.random.default_rng(0), np.arange(300) < 180

    def differ(rows, is_member):
        columns = {"a": rows[:, 0], "b": rows[:, 1]}
        return shift.shift_of(rows, columns, {}, is_member, random)

    rows = random.normal(size=(300, 2))
    rows[:, 1] = np.abs(rows[:, 1]) * np.sign(rows[:, 0]) * np.where(is_member, 1, -1)
    found = differ(rows, is_member)
    assert (found.tables_differ, found.columns, found.auc > 0.7) == (True, [], True)
    monkeypatch.setattr(shift, "_SHUFFLES", 99)
    tied = (random.poisson(1, (40, 2)).astype(float) for _ in range(60))
    assert sum(differ(each, np.arange(40) < 25).p_value <= 0.2 for each in tied) <= 22


def test_members_among_the_non_members_count_as_members(model):
    found = attacked(model, others=pd.concat([OTHERS, MEMBERS[:50]]))
    assert (found.rows_in_both, found.findings[0].membership.non_members) == (50, 120)
    assert "50 of the non-members are among the members" in found.warnings[0]


def test_rows_that_are_equal_by_chance_favour_neither_table():
    random, is_member = np.random.default_rng(0), np.arange(2000) < 1000
    rows = torch.tensor(random.integers(400, size=(2000, 1))).float()
    found = overlap_of(rows, torch.zeros(2000), is_member, random)
    assert (found.is_chance, len(found.distinct)) == (True, len(rows.unique()))
    assert 0.4 < is_member[found.distinct].mean() < 0.6  # four standard errors


def test_saved_gradients_give_back_their_rows_unless_they_are_noisy(model, tmp_path, monkeypatch):
    monkeypatch.setattr("fldp_audit.external.reconstruction._STEPS", 10)
    sites = ["north", "south"] * 60
    members, others = MEMBERS.assign(site=sites), OTHERS.assign(site=sites)
    found = {}
    for noise in 0, 1:
        folder = tmp_path / str(noise)
        save_update(folder / "south/1", MEMBERS[1:13:2], noise=noise, sent="gradient")
        (folder / "south/1/rows.txt").write_text("1 3 5\n7 9 11\n")
        options = {"sent": "gradient", "client_column": "site", "epsilon": 1, "delta": 1e-5}
        exposure = attacked(model, members, others, updates=folder, **options)
        (found[noise],) = exposure.of_family(ReconstructionFinding)
        judged = {e.observer: e.trials for e in exposure.of_family(MembershipFinding)}
        assert judged == {"public": 240, "server": 120}
    assert (found[0].whole, found[0].whole_baseline, found[0].labels_right) == (1, 0, 1)
    assert found[0].columns[:3] == ["age", "ward", "lab0"]
    assert (
        found[0].examples[0].recovered.cells[:2]
        in MEMBERS[["age", "ward"]].astype(str).values.tolist()
    )
    assert (found[1].is_chance, found[1].without_privacy, found[1].allowed) == (True, 1, 1)
    doubts = attacked(model, updates=tmp_path / "0", batch_size=6).warnings
    assert any("--sent gradient" in each for each in doubts)


def test_swapped_tables_and_misread_updates_are_not_called_clean(model, tmp_path):
    swapped = attacked(model, OTHERS, MEMBERS)
    assert (swapped.outcome, "swapped" in swapped.summary) == ("inconclusive", True)
    save_update(tmp_path / "1", MEMBERS[:4])
    misread = attacked(model, updates=tmp_path, sent="difference", batch_size=4)
    assert any("--sent weights" in each for each in misread.warnings)


def test_an_update_of_other_people_is_no_leak_although_one_has_a_double(model, tmp_path):
    save_update(tmp_path / "1", pd.concat([patients(4, 3), MEMBERS[:1]]))
    (found,) = attacked(model, updates=tmp_path).of_family(ReconstructionFinding)
    assert (found.is_chance, found.exact) == (True, 0)


def test_the_server_finds_the_members_in_updates_that_the_model_does_not_show(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("fldp_audit.external.reconstruction._MOST_ROWS", 10)
    save_update(tmp_path / "1", MEMBERS[:40])
    found = attacked(own["net"](), MEMBERS[:40], updates=tmp_path)
    aucs = {each.attack: each.auc for each in found.findings}
    assert aucs["gradient-alignment"] > 0.8 > 0.66 > aucs["loss"]
    assert any("No update was reconstructed" in each for each in found.not_examined)


@pytest.mark.parametrize(
    "head", ["one logit", "sigmoid", "softmax", "log-softmax", "swapped", "object"]
)
def test_every_form_of_output_gives_the_same_scores(model, head):
    changed = copy.deepcopy(model)
    last = changed[-1]
    for each in last.weight, last.bias:
        if head in ("one logit", "sigmoid"):
            each.data = each.data[1:] - each.data[:1]
        elif head == "swapped":
            each.data = each.data.flip(0)
    ends = {"sigmoid": nn.Sigmoid(), "softmax": nn.Softmax(1), "log-softmax": nn.LogSoftmax(1)}
    changed.append(ends.get(head, nn.Identity()))
    if head == "object":
        changed.register_forward_hook(lambda _, __, logits: SimpleNamespace(logits=logits))
    found = attacked(changed, classes=np.array(["yes", "no"]) if head == "swapped" else ())
    losses = [
        cross_entropy(model(x), y, reduction="none") for x, y in map(tensors, (MEMBERS, OTHERS))
    ]
    assert found.findings[0].auc == pytest.approx(
        (losses[0][:, None] < losses[1]).numpy().mean(), abs=5e-3
    )


def test_a_regression_on_images_with_batch_norm():
    torch.manual_seed(0)
    x, y = torch.randn(80, 1, 6, 6), 5 * torch.randn(80, 1) + 10
    net = nn.Sequential(
        nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(96, 1)
    )
    trained(net, x[:40], y[:40], 80, 0.01, nn.functional.mse_loss)
    members = torch.utils.data.TensorDataset(x[:40], y[:40])
    found = attack(net, members, (x[40:], y[40:]), task="regression", shadows=0)
    assert (found.outcome, found.fit.members > 0.9 > 0 > found.fit.non_members) == ("leak", True)


def test_tokens_and_tied_weights_and_nothing_found(tmp_path):
    def net(shape, classes):
        layers = (
            nn.Embedding(classes, 4),
            nn.Flatten(),
            nn.Linear(4 * shape[0], 4),
            nn.Linear(4, classes),
        )
        layers[-1].weight = layers[0].weight
        return nn.Sequential(*layers)

    torch.manual_seed(0)
    x = torch.randint(3, (400, 9))
    save_model(trained(net((9,), 3), x, x[:, 0], 20), tmp_path / "tied.safetensors")
    sides = ((each.numpy(), each[:, 0].numpy()) for each in x.split(200))
    found = attack(net, *sides, weights=tmp_path / "tied.safetensors", shadows=0)
    assert (found.outcome, found.fit.members > 0.9) == ("nothing-found", True)
    assert "does not show that the model is private" in found.summary


def test_the_preprocessing_gets_the_users_own_types(model):
    def inputs(rows):
        return own["inputs"](rows.assign(ward=np.array(WARDS)[rows.ward.cat.codes]))

    frames = (e.assign(ward=pd.Categorical(e.ward, WARDS), note=e.age) for e in (MEMBERS, OTHERS))
    found = attacked(model, *frames, preprocess=inputs)
    assert found.fit.members > 0.95
    assert "the same inputs whatever is in note" in found.warnings[0]


def rescaled(rows):
    return own["inputs"](rows.assign(age=rows.age - rows.age.mean()))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"preprocess": None}, "Not every cell is a number in the columns ward"),
        ({"preprocess": None, "drop": "ward"}, r"fails on rows of shape \(12,\)"),
        ({"preprocess": rescaled}, "other inputs when it gets other rows"),
        ({"preprocess": lambda rows: rows["agee"]}, "KeyError: 'agee'"),
        ({"preprocess": lambda rows: (own["inputs"](rows),)}, "a row for each row"),
        ({"others": OTHERS.drop(columns="age")}, "non-members lack the columns age"),
        ({"others": OTHERS.assign(lab3=np.nan)}, "row 1 of the non-members, input 8 is missing"),
        ({"others": OTHERS.assign(ill="maybe")}, "ill has 3 values .* 2 outputs"),
        ({"others": OTHERS.assign(ill=None)}, "row 1 of the non-members, ill is missing"),
        ({"others": MEMBERS}, "120 non-members are among the members"),
        ({"others": tensors(OTHERS)}, "both be tables"),
        ({"others": "nowhere.csv"}, "nowhere.csv with the non-members"),
        ({"classes": ["no", "si"]}, "Unknown value of ill 'yes'"),
        ({"label": None}, "--label"),
        ({"sensitive": "wards"}, "Did you mean 'ward'"),
        ({"task": "regression"}, "must be a number"),
        ({"task": "survival"}, "Unknown task"),
        ({"epsilon": 1}, "both --epsilon and --delta"),
        ({"shadows": 3}, "in pairs"),
        ({"updates": "nowhere"}, "no folder of updates"),
        ({"out": "a.txt"}, "must end in"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(model, options, cause):
    with pytest.raises(Refusal, match=cause):
        attacked(model, **options)


def test_files_that_do_not_fit_are_refused_by_name(model, tmp_path, monkeypatch):
    state, path = model.state_dict(), tmp_path / "a.safetensors"
    for saved, cause in [
        (
            state | {"0.bias": torch.zeros(3)},
            r"0.bias has shape \(3,\), but the model's .*\(160,\)",
        ),
        (state | {"0.bias": torch.full((160,), torch.nan)}, "0.bias holds a NaN"),
        ({f"net.{k}": v for k, v in state.items()}, "lacks the model's 0.weight.* has net.0.bias"),
    ]:
        save_file(saved, path)
        with pytest.raises(Refusal, match=cause):
            attacked(own["net"], weights=path)
    torch.save(state, tmp_path / "a.pt")
    with pytest.raises(Refusal, match="pickle, which is never loaded"):
        attacked(own["net"], weights=tmp_path / "a.pt")
    with pytest.raises(Refusal, match="needs its trained weights"):
        attacked(own["net"])

    save_update(update := tmp_path / "updates/west/1", MEMBERS[:3])
    with pytest.raises(Refusal, match="updates are from west, but the rows' clients are east"):
        attacked(
            model,
            *(e.assign(site="east") for e in (MEMBERS, OTHERS)),
            client_column="site",
            updates=update.parent,
        )
    (update / "rows.txt").write_text("120")
    with pytest.raises(Refusal, match="from 0 to 119"):
        attacked(model, updates=update.parent)
    (update / "sent.safetensors").write_bytes((update / "received.safetensors").read_bytes())
    with pytest.raises(Refusal, match="clone it before training"):
        attacked(model, updates=update.parent)
    (update / "sent.safetensors").unlink()
    with pytest.raises(Refusal, match=r"no file .*sent\.safetensors"):
        attacked(model, updates=update.parent)
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(Refusal, match="install pandas"):
        attacked(model, *(each.to_dict("list") for each in (MEMBERS, OTHERS)))
