import csv
import io
import json
import os
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import polars as pl
import pytest
import torch

import graphadv
from graphadv.cli import main
from graphadv.data.synthetic import planted_graph
from tests.helpers import run_python


def write_graph(folder, order, features=True):
    data, names = (planted_graph(300, 10, 7, 3, signal=0.6), ["=1+1", *(f"{node:04}" for node in range(1, 300))])
    columns = {f"f{at}": 1000 * column.numpy() + 50 for at, column in enumerate(data.x.t()) if features}
    labels = [["ant", "bee", "cow"][y] for y in data.y]
    pl.DataFrame({"id": names, **columns, "label": labels})[order].write_csv(folder / "nodes.csv")
    pairs = {(names[i], names[j]) for i, j in data.edge_index.t().tolist() if i < j and i in order and j in order}
    pl.DataFrame(sorted(pairs), ["source", "target"], orient="row").write_csv(folder / "edges.csv")
    return [str(folder / "edges.csv"), "--nodes", str(folder / "nodes.csv")], dict(zip(names, labels, strict=True))


@pytest.mark.parametrize("features", [True, False])
def test_train_evaluate_and_predict_on_a_later_graph(tmp_path, capsys, features):
    tables, truth = write_graph(tmp_path, list(range(250)), features)
    run = str(tmp_path / "run")
    assert main(["train", *tables, "--out", run, "--epochs", "40", "--no-progress", "--seed", "3"]) == 0
    report = json.loads((tmp_path / "run/metrics.json").read_text())
    assert (report["settings"]["undirected"], len(report["history"])) == (True, 40)
    assert report["test"] == graphadv.load(f"{run}/model.npz").metrics["test"] > 0.8
    assert (tmp_path / "run/curves.png").read_bytes().startswith(b"\x89PNG")
    capsys.readouterr()

    assert main(["evaluate", run, *tables, "--attacks", "dice", "--budgets", "0.2"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:4] == ["clean", "0.0%", "0", f"{report['test']:.3f}"]

    write_graph(tmp_path, list(reversed(range(300))), features)
    assert main(["predict", run, *tables]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["id"] for row in rows] == [*reversed(list(truth)[1:]), "'=1+1"]
    assert sum(row["prediction"] == truth[row["id"]] for row in rows[:50]) > 40
    for row in rows:
        chances = {name: float(row[f"probability_{name}"]) for name in ("ant", "bee", "cow")}
        assert (max(chances, key=chances.get), sum(chances.values())) == (row["prediction"], pytest.approx(1))

    before = (tmp_path / "run/model.npz").read_bytes()
    assert main(["train", *tables, "--out", run]) == 1
    assert capsys.readouterr().err.count("\n") == 1
    assert (tmp_path / "run/model.npz").read_bytes() == before


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command on a small graph's tables in the working folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    write_graph(tmp_path, list(range(250)))

    def run(line, status=0):
        short = re.sub("^train", "train --epochs 8 --no-progress", line)
        found = main(short.replace("TABLES", "edges.csv --nodes nodes.csv").split())
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train missing.npz --out run", "No such file"),
        ("train a/b --out run", "neither a file"),
        ("train x.npz --eps big --out run", "eps must be"),
        ("train x.npz --ignore a --out run", "--ignore is for tables"),
        ("train TABLES --largest-component --out run", "is for .npz files"),
        ("train TABLES --encoding utf-9 --out run", "--encoding utf-9 is unknown"),
        ("train TABLES --ignore label --out run", "already has another use"),
        ("train TABLES --out nodes.csv", "is not a folder"),
        ("train TABLES --out run --checkpoint run/model.npz", "choose another name"),
        ("train TABLES --out run --split nodes.csv", "nodes.csv is not JSON"),
        ("predict run TABLES --out p.xlsx", "--out must end in"),
        ("predict run TABLES --out .", "is a folder"),
        ("predict run TABLES --out nodes.csv --overwrite", "is an input of this command"),
        ("evaluate run TABLES --out plot.csv", "--out must end in"),
        ("evaluate run TABLES --graphs a.npz", "which is no file"),
    ],
)
def test_errors_are_one_line_and_come_before_the_work(command, line, message):
    (error,) = command(line, status=1).err.splitlines()
    assert message in error
    assert not Path("run").exists()


def test_edges_go_both_ways_however_they_are_listed_unless_the_model_is_directed(command):
    edges = pl.read_csv("edges.csv", infer_schema=False)
    back = edges.select(source="target", target="source")
    pl.concat([edges, back[:1]]).write_csv("stray.csv")
    pl.concat([edges, back]).write_csv("both.csv")
    assert "f0, f1, f2, f3, f4, f5, f6 -> number" in command("train stray.csv --nodes nodes.csv --out a").err
    command("train TABLES --out b --no-undirected")
    for run, distinct in (("a", 1), ("b", 3)):
        found = {command(f"predict {run} {name}.csv --nodes nodes.csv").out for name in ("edges", "stray", "both")}
        assert len(found) == distinct


def test_names_of_classes_stay_text(command):
    Path("nodes.csv").write_text(Path("nodes.csv").read_text().replace("ant", '"=A1,""x"""').replace("bee", "id"))
    command("train TABLES --out run")
    header, *rows = csv.reader(io.StringIO(command("predict run TABLES").out))
    assert header[3:] == ['probability_=A1,"x"', "probability_cow", "probability_id"]
    assert {row[1] for row in rows} == {'\'=A1,"x"', "cow", "id"}


def test_an_interrupted_run_is_kept_beside_a_finished_one(command, monkeypatch):
    command("train TABLES --out run")
    before = files_in("run")
    stopped = partial(graphadv.train_fast, callback=lambda _: signal.default_int_handler(signal.SIGINT, None))
    monkeypatch.setattr("graphadv.cli.train.train_fast", stopped)
    folder = re.search(r"this one is in (\S+)", command("train TABLES --out run --overwrite", status=130).err)[1]
    assert (files_in("run"), files_in(folder).keys()) == (before, before.keys())
    assert graphadv.load(f"{folder}/model.npz").interrupted


def test_a_run_that_appears_meanwhile_is_not_replaced(command, monkeypatch):
    Path("run").mkdir()
    raced = partial(graphadv.train_fast, callback=lambda _: Path("run/model.npz").write_text("another"))
    monkeypatch.setattr("graphadv.cli.train.train_fast", raced)
    command("train TABLES --out run")
    assert (files_in("run"), len(list(Path("run").glob("run-*/model.npz")))) == ({"model.npz": b"another"}, 1)


def test_a_failed_write_costs_neither_the_old_files_nor_the_new_model(command, monkeypatch):
    command("train TABLES --out run")
    command("predict run TABLES --out run/p.csv")
    command("evaluate run TABLES --attacks random --budgets 0.1 --out run/p.png")
    before = files_in("run")

    def full_disk(_, path, **options):
        Path(path).write_text("cut")
        raise OSError("No space left on device")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", full_disk)
    spare = re.search(r"its model is in (\S+)", command("train TABLES --out run --seed 1 --overwrite", 1).err)[1]
    assert graphadv.load(spare).settings["seed"] == 1
    command("evaluate run TABLES --attacks --out run/p.png --overwrite", status=1)
    monkeypatch.setattr("os.fsync", lambda _: full_disk(None, "elsewhere"))
    command(f"predict {spare} TABLES --out run/p.csv --overwrite", status=1)
    assert files_in("run") == before


@pytest.mark.parametrize("edges", ["once", "mixed"])
@pytest.mark.parametrize("model", ["classes", "featureless", "directed"])
def test_models_trained_from_tables_by_0_3_predict_as_they_did(command, model, edges):
    """Release 0.3.0 trained each model on these tables, and wrote MODEL_EDGES.csv."""
    stored = Path(__file__).with_name("stored") / "tables"
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    command(f"predict {model}.npz {edges}.csv --nodes nodes.csv --out now.csv")
    expected = pl.read_csv(f"{model}_{edges}.csv")
    assert pl.read_csv("now.csv")[expected.columns].rows() == [pytest.approx(row, abs=2e-4) for row in expected.rows()]


def test_help_imports_no_torch():
    printed = run_python(
        """
        import sys
        sys.modules["torch"] = None
        from graphadv.cli import main
        main(["train", "--help"])
        """
    )
    assert "--step-size" in printed


def test_demo(capsys):
    assert main(["demo"]) == 0
    rows = [line.split()[-3:] for line in capsys.readouterr().out.splitlines() if line.startswith(("plain", "default"))]
    plain, _, adversarial = torch.tensor([[float(cell) for cell in row] for row in rows])
    assert adversarial[-1] > plain[-1]


def clean_score(printed):
    return printed.out.splitlines()[1].split()[3]


def noisy_nodes():
    """Every third label is wrong, so that a score depends on which nodes are scored."""
    label = pl.when(pl.int_range(pl.len()) % 3 == 0).then(pl.col("label").shuffle(0)).otherwise("label")
    return pl.read_csv("nodes.csv", infer_schema=False).with_columns(label)


@pytest.mark.parametrize("source", ["drawn", "rows", "ids", "column"])
def test_evaluate_scores_the_test_nodes_of_training_wherever_they_are(command, source):
    nodes, parts = noisy_nodes(), {"train": range(100), "valid": range(100, 150), "test": range(150, 250)}
    if source == "column":
        nodes = nodes.with_columns(split=pl.Series([part for part, rows in parts.items() for _ in rows]))
    nodes.write_csv("nodes.csv")
    members = nodes["id"] if source == "ids" else range(250)
    Path("s.json").write_text(json.dumps({part: [members[at] for at in rows] for part, rows in parts.items()}))
    split = "--split s.json" if source in ("rows", "ids") else ""
    command(f"train TABLES --out run {split}")
    expected = f"{json.loads(Path('run/metrics.json').read_text())['test']:.3f}"

    added = nodes[:40].with_columns(id="new" + pl.col("id"), label=pl.lit("ant"))
    pl.concat([added, nodes.reverse()]).write_csv("nodes.csv")
    for option in {"", split}:
        assert clean_score(command(f"evaluate run TABLES {option} --attacks")) == expected


def test_evaluate_writes_its_report_and_the_attacked_graphs(command):
    command("train TABLES --out run")
    pl.read_csv("nodes.csv", infer_schema=False).reverse().write_csv("nodes.csv")
    line = "evaluate run TABLES --part valid --budgets 0.1 --local-budget --node-limit 2 --attack-options rounds=2"
    assert "attack/s" in command(f"{line} --json report.json --save-graphs graphs").err
    report, trained = (json.loads(Path(name).read_text()) for name in ("report.json", "run/metrics.json"))
    clean, *_, search, inject = report["rows"]
    assert (clean[report["metric"]], set(clean["classes"])) == (trained["valid"], {"ant", "bee", "cow"})
    assert (report["seen"]["valid"], report["settings"]["node_limit"]) == (report["settings"]["scored"], 2)
    assert (inject["attack"], Path("graphs/inject_0.1_x.npz").is_file()) == ("inject", True)
    assert "exists already" in command(f"{line} --save-graphs graphs", status=1).err
    command(f"{line} --attacks --graphs graphs/search_0.1.npz --json report.json --overwrite")
    again = json.loads(Path("report.json").read_text())["rows"][1]
    assert (again["flips"], again["classes"]) == (search["flips"], search["classes"])


def test_evaluate_never_scores_nodes_that_were_trained_on(command):
    nodes = noisy_nodes()
    nodes.with_columns(split=pl.Series(["train", "test"] * 125)).write_csv("nodes.csv")
    command("train TABLES --out run")
    Path("s.json").write_text('{"test": [1, 2]}')
    assert "trained on, such as '0002'" in command("evaluate run TABLES --split s.json --attacks", status=1).err

    other = nodes.with_columns(pl.col("label").shuffle(1))
    other.write_csv("nodes.csv")
    assert "name the nodes to score" in command("evaluate run TABLES --attacks", status=1).err
    other.with_columns(split=pl.lit("test")).write_csv("nodes.csv")
    guesses = pl.read_csv(command("predict run TABLES").out.encode(), infer_schema=False)["prediction"]
    assert clean_score(command("evaluate run TABLES --attacks")) == f"{(guesses == other['label'])[1::2].mean():.3f}"


def test_a_model_of_0_3_is_scored_on_a_split_column_but_never_on_a_new_draw(command):
    shutil.copytree(Path(__file__).with_name("stored") / "tables", ".", dirs_exist_ok=True)
    line, expected = "evaluate classes.npz once.csv --nodes nodes.csv --attacks", graphadv.load("classes.npz").metrics
    assert clean_score(command(line)) == f"{expected['test']:.3f}"
    Path("nodes.csv").write_text(re.sub(r";\w+\n", "\n", Path("nodes.csv").read_text()))
    assert "does not record its test nodes" in command(line, status=1).err


@pytest.mark.parametrize(("labels", "task"), [([-1, 1], "--task binary"), ([-1, 1], ""), (range(250), "")])
def test_signed_classes_and_quantities_from_training_to_prediction(command, labels, task):
    nodes = pl.read_csv("nodes.csv", schema_overrides={"id": pl.String}).sort("f0")
    nodes.with_columns(label=pl.Series(labels).gather([at * len(labels) // 250 for at in range(250)])).write_csv(
        "nodes.csv"
    )
    command(f"train TABLES --out run --lr 0.05 --epochs 20 {task}")
    report = json.loads(Path("run/metrics.json").read_text())
    assert clean_score(command("evaluate run TABLES --attacks")) == f"{report['test']:.3f}"
    found = pl.read_csv(command("predict run TABLES").out.encode(), schema_overrides={"id": pl.String})
    if len(labels) == 2:
        assert found.columns[3:] == ["probability_-1", "probability_1"]
        assert (found["prediction"] == (found["probability_1"] - 0.5).sign()).all()
        assert (found["prediction"] == pl.Series([-1] * 125 + [1] * 125)).mean() > 0.7
    else:
        assert (report["metric"], found.columns) == ("rmse", ["id", "prediction"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1]", "must hold a JSON object"),
        ('{"train": [1], "Train": [2]}', "each at most once"),
        ('{"train": [null, 1, 2]}', "train has None"),
        ('{"train": [250]}', "no row counted from 0"),
        ('{"train": ["1"]}', "no node has that id"),
    ],
)
def test_faults_in_a_split_file(command, text, message):
    Path("s.json").write_text(text)
    assert message in command("train TABLES --out run --split s.json", status=1).err


def test_predictions_can_go_into_a_pipe(command):
    command("train TABLES --out run")
    reading, writing = os.pipe()
    with open(reading) as source:
        with open(writing, "w"):
            command(f"predict run TABLES --out /dev/fd/{writing}")
        assert source.read() == command("predict run TABLES").out
