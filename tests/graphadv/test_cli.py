import csv
import io
import json

import polars as pl
import pytest
import torch

import graphadv
from graphadv.cli import main
from graphadv.data.synthetic import planted_graph
from graphadv.data.tables import read_for_training
from tests.helpers import run_python

NODES = "id,size,age,label,split\n007,1.5,3,cat,train\nNA,2.25,4,dog,valid\n7,0.5,8,,\n#4,1,1,cat,test\n"
EDGES = "source,target,weight\n007,NA,0.5\n7,#4,2\n#4,NA,1\n"


def read(folder, nodes=NODES, edges=EDGES, **options):
    for name, text in (("nodes.csv", nodes), ("edges.csv", edges)):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_for_training(folder / "edges.csv", folder / "nodes.csv", **options)


def content(tables):
    return (tables.ids.to_list(), tables.vocabulary, {name: value.tolist() for name, value in tables.data})


def test_tables_are_read_as_typed(tmp_path):
    ids, vocabulary, data = content(tables := read(tmp_path))
    assert (ids, vocabulary.classes, vocabulary.features) == (["007", "NA", "7", "#4"], ["cat", "dog"], ["age", "size"])
    assert (data["edge_index"], data["edge_weight"], data["y"]) == ([[0, 2, 3], [1, 3, 1]], [0.5, 2, 1], [0, 1, -1, 0])
    assert (data["train_mask"], data["test_mask"]) == ([True, False, False, False], [False, False, False, True])
    assert tables.pairs_once
    assert not read(tmp_path, edges=EDGES + "NA,007,1\n").pairs_once


def header(change):
    return lambda text: change(text.split("\n", 1)[0]) + "\n" + text.split("\n", 1)[1]


SPELLINGS = {
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "upper case": header(str.upper),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,\n"),
    "comments": lambda text: "# id, source\n" + text.replace("\n", "\n# a, b, c\n#note\n"),
    "title": lambda text: "Export of the id and source lists\nJanuary,,\n" + text,
    "quotes": lambda text: "".join(",".join(f'"{c}"' for c in line.split(",")) + "\n" for line in text.splitlines()),
    "row numbers": lambda text: "".join(
        f"{at - 1 if at else ''},{line}\n" for at, line in enumerate(text.splitlines())
    ),
    "no last newline": str.strip,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_give_the_same_graph(tmp_path, name):
    assert content(read(tmp_path, *map(SPELLINGS[name], (NODES, EDGES)))) == content(read(tmp_path))


@pytest.mark.parametrize(
    "edges", [header(lambda _: "")(EDGES), header(lambda _: "a,b,weight")(EDGES), EDGES.replace(",", "  ")]
)
def test_edges_with_other_headers_or_none(tmp_path, edges):
    assert content(read(tmp_path, edges=edges)) == content(read(tmp_path))


def test_an_accent_is_one_letter_however_it_is_encoded(tmp_path):
    composed, decomposed = "Zo\u00eb", "Zoe\u0308"
    nodes = NODES.replace("NA", decomposed).replace("cat,train", f"{composed},train").replace("cat", decomposed)
    ids, vocabulary, data = content(read(tmp_path, nodes, EDGES.replace("NA", composed)))
    assert (ids[1], vocabulary.classes, data) == (decomposed, [composed, "dog"], content(read(tmp_path))[2])


def test_parquet(tmp_path):
    expected = content(read(tmp_path))
    for name in ("nodes", "edges"):
        texts = dict.fromkeys(["id"] if name == "nodes" else ["source", "target"], pl.String)
        pl.read_csv(tmp_path / f"{name}.csv", schema_overrides=texts).write_parquet(tmp_path / f"{name}.parquet")
    assert content(read_for_training(tmp_path / "edges.parquet", tmp_path / "nodes.parquet")) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"edges": EDGES + "\n# x\n07,NA,1\n"}, r"edges.csv, row 7: source '07': there is no such node"),
        ({"edges": EDGES + "7,NA,-1\n"}, r"edges.csv, row 5: weight '-1': weights cannot be negative"),
        ({"edges": EDGES + "7,NA\n"}, "edges.csv, row 5: it has 2 cells, and the header has 3"),
        ({"edges": "a,b,c\n7,NA,7\n"}, "cannot tell which"),
        ({"edges": "source;target;weight\n7;NA;1,500\n"}, "row 2: .*decimals or thousands"),
        ({"edges": ""}, "edges.csv has no rows"),
        ({"nodes": NODES + "NA,1,1,cat,\n"}, "nodes.csv, row 6: id 'NA': this id is on an earlier row"),
        ({"nodes": NODES + "9,big,1,cat,\n"}, "nodes.csv, row 6: size 'big': expected a number"),
        ({"nodes": NODES + "9,,1,cat,\n"}, "nodes.csv, row 6: size is empty"),
        ({"nodes": NODES + "9,1,1,NA,\n"}, "row 6: label 'NA': .*--unlabelled"),
        ({"nodes": NODES + "9,1,1,cat,holdout\n"}, "row 6: split 'holdout'"),
        ({"nodes": NODES + "9,1,1,Cat.,\n"}, "row 6: label 'Cat.': an earlier row spells"),
        ({"nodes": NODES + "Total,5.25,16,,\n"}, "row 6: id 'Total': this looks like a row of totals"),
        ({"nodes": NODES.replace("age", "Size")}, "has 'size' twice"),
        ({"nodes": NODES.replace("age", "class")}, "both 'class' and 'label'"),
        ({"nodes": NODES.replace("label", "kind")}, "no label column.*--label-column"),
        ({"nodes": NODES.replace("dog", "bär").encode("cp1252")}, "row 3: this is not UTF-8"),
    ],
)
def test_faults_name_the_file_the_row_and_the_cause(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, **files)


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
    assert capsys.readouterr().out.splitlines()[1].split() == ["clean", "0.0%", "0", f"{report['test']:.3f}"]

    write_graph(tmp_path, list(reversed(range(300))), features)
    assert main(["predict", run, *tables]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["id"] for row in rows] == [*reversed(list(truth)[1:]), "'=1+1"]
    assert sum(row["prediction"] == truth[row["id"]] for row in rows[:50]) > 40

    before = (tmp_path / "run/model.npz").read_bytes()
    assert main(["train", *tables, "--out", run]) == 1
    assert capsys.readouterr().err.count("\n") == 1
    assert (tmp_path / "run/model.npz").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["missing.npz"], "No such file"), (["a/b"], "neither a file"), (["x.npz", "--eps", "big"], "eps must be")],
)
def test_errors_are_one_line(tmp_path, capsys, arguments, message):
    assert main(["train", *arguments, "--out", str(tmp_path / "run")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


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
