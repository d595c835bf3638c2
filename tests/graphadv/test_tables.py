import bz2
import datetime
import gzip

import numpy as np
import polars as pl
import pytest

from graphadv.data.tables import read_for_model, read_for_training

NODES = "id,size,age,label,split\n007,1.5,3,cat,train\nNA,2.25,4,dog,valid\n7,0.5,8,,\n#4,1,1,cat,test\n"
EDGES = "source,target,weight\n007,NA,0.5\n7,#4,2\n#4,NA,1\n"


def read(folder, nodes=NODES, edges=EDGES, **options):
    for name, text in (("nodes.csv", nodes), ("edges.csv", edges)):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_for_training(folder / "edges.csv", folder / "nodes.csv", **options)


def content(tables):
    return (tables.ids.to_list(), tables.vocabulary, {name: value.tolist() for name, value in tables.data})


def nodes_with(**columns):
    """60 nodes with one real feature, unless `columns` replaces it."""
    base = {"id": [f"n{i}" for i in range(60)], "size": np.sin(range(60)), "label": ["a", "b", "c"] * 20}
    return pl.DataFrame(base | {k: [v[i % len(v)] for i in range(60)] for k, v in columns.items()}).write_csv()


def read_nodes(folder, options=None, **columns):
    return read(folder, nodes_with(**columns), "source,target\nn0,n1\n", **options or {})


def unscaled(tables, vocabulary=None):
    vocabulary = vocabulary or tables.vocabulary
    return tables.data.x.double().numpy() * vocabulary.spread + vocabulary.center


def test_tables_are_read_as_typed(tmp_path):
    ids, vocabulary, data = content(tables := read(tmp_path))
    assert (ids, vocabulary.classes) == (["007", "NA", "7", "#4"], ["cat", "dog"])
    assert unscaled(tables) == pytest.approx(np.array([[3, 1.5], [4, 2.25], [8, 0.5], [1, 1]]))
    assert (data["edge_index"], data["edge_weight"], data["y"]) == ([[0, 2, 3], [1, 3, 1]], [0.5, 2, 1], [0, 1, -1, 0])
    assert (data["train_mask"], data["test_mask"]) == ([True, False, False, False], [False, False, False, True])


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
        ({"edges": EDGES + "7,NA\n"}, "edges.csv, row 5: it has 2 cells, and the table has 3 columns"),
        ({"edges": "a,b,c\n7,NA,7\n"}, "cannot tell which"),
        ({"edges": "source;target;weight\n7;NA;1,500\n"}, "row 2: .*decimals or thousands"),
        ({"edges": ""}, "edges.csv has no rows"),
        ({"nodes": NODES + "NA,1,1,cat,\n"}, "nodes.csv, row 6: id 'NA': this id is on an earlier row"),
        ({"nodes": NODES + "9,big,1,cat,\n"}, "nodes.csv, row 6: size 'big': expected a number"),
        ({"nodes": NODES + "9,inf,1,cat,\n"}, "nodes.csv, row 6: size 'inf': expected a number"),
        ({"nodes": nodes_with(size=["12 kg", "9 kg"]), "edges": "n0,n1"}, "row 2: size '12 kg': .*--categorical"),
        ({"nodes": NODES + '9,1,1,cat,"\n8,1,1,cat,\n'}, "nodes.csv, row 6: a quote is not closed"),
        ({"edges": EDGES + "7,NA,\n"}, "edges.csv, row 5: weight is empty"),
        ({"nodes": NODES + "9,1,1,NA,\n"}, "row 6: label 'NA': .*--unlabelled"),
        ({"nodes": NODES + "9,1,1,cat,holdout\n"}, "row 6: split 'holdout'"),
        ({"nodes": NODES + "9,1,1,Cat.,\n"}, "row 6: label 'Cat.': an earlier row spells"),
        ({"nodes": NODES + "Total,5.25,16,,\n"}, "row 6: id 'Total': this looks like a row of totals"),
        ({"nodes": NODES.replace("age", "Size")}, "has 'size' twice"),
        ({"nodes": NODES.replace("age", "class")}, "both 'class' and 'label'"),
        ({"nodes": NODES.replace("label", "kind")}, "no column 'label'.*--label-column"),
        ({"nodes": b"PK\3\4\0\0"}, "nodes.csv is not text"),
    ],
)
def test_faults_name_the_file_the_row_and_the_cause(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, **files)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_the_encodings_of_excel(tmp_path, encoding):
    nodes, edges = (text.replace("NA", "Zoë").replace("dog", "bär €") for text in (NODES, EDGES))
    assert content(read(tmp_path, nodes.encode(encoding), edges)) == content(read(tmp_path, nodes, edges))


def test_any_other_encoding_can_be_named(tmp_path):
    nodes = NODES.replace("dog", "пёс").encode("cp1251")
    assert "--encoding" in read(tmp_path, nodes).report[0]
    assert read(tmp_path, nodes, encoding="cp1251").vocabulary.classes == ["cat", "пёс"]


@pytest.mark.parametrize(("ending", "module"), [("gz", gzip), ("bz2", bz2)])
def test_compressed_files(tmp_path, ending, module):
    expected, path = content(read(tmp_path)), tmp_path / f"edges.csv.{ending}"
    path.write_bytes(module.compress(EDGES.encode()))
    assert content(read_for_training(path, tmp_path / "nodes.csv")) == expected
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cannot be read"):
        read_for_training(path, tmp_path / "nodes.csv")


def test_a_quoted_cell_may_span_lines(tmp_path):
    nodes = NODES.replace("dog", '"big\n\n# ""dog"", brown"')
    assert read(tmp_path, nodes).vocabulary.classes == ['big\n\n# "dog", brown', "cat"]
    with pytest.raises(ValueError, match="row 6: size 'x'"):
        read(tmp_path, nodes + "9,x,1,cat,\n")


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ("# source,target,year\nto,##ing,2020\n", [[1], [2]]),
        ("# target,source\nto,##ing\n", [[2], [1]]),
        ("# target source\nto ##ing \n", [[2], [1]]),
        ("cited,source\nto,##ing\n", [[2], [1]]),
        ("# Nodes: 4 Edges: 1\n# FromNodeId\tToNodeId\nto\t##ing\n", [[1], [2]]),
        ("##ing,a\n#-x,to\na,to\n", [[2, 3, 0], [0, 1, 1]]),
    ],
)
def test_headers_comments_and_ids_that_look_like_them(tmp_path, edges, expected):
    data = read(tmp_path, "id,label\na,x\nto,y\n##ing,y\n#-x,x\n", edges).data
    assert (data.edge_index.tolist(), data.edge_weight) == (expected, None)


@pytest.mark.parametrize(
    ("cells", "beside", "expected"),
    [
        (["1.500", "750"], "2,07", [1500, 750]),
        (["1.500", "750"], "2.07", [1.5, 750]),
        (["1,500", "750"], "2,07", [1.5, 750]),
        (["1,500", "750"], "2.07", [1500, 750]),
        (["1.234,5", "\u22121\u00a0000"], "2", [1234.5, -1000]),
        (["1,234.5", "1E-2"], "2", [1234.5, 0.01]),
        (["TRUE", "false"], "2", [1, 0]),
        (["no", "Yes"], "2", [0, 1]),
    ],
)
def test_numbers(tmp_path, cells, beside, expected):
    tables = read(tmp_path, f"id;f;g;label\n0;{cells[0]};{beside};a\n1;{cells[1]};3;b\n", "0,1")
    assert unscaled(tables)[:, 0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["2024-01-31", "2024-02-01"], {}),
        (["2024-01-31T05:30:00+05:30", "2024-02-01 00:00:00Z"], {}),
        (["31/01/2024", "01/02/2024"], {}),
        (["1/31/24", "2/1/24 12:00 AM"], {"day_first": True}),
        (["31.01.2024", "01.02.2024"], {}),
        (["31 Jan 2024", "February 1, 2024"], {}),
    ],
)
def test_dates_are_days(tmp_path, cells, options):
    day = (datetime.date(2024, 1, 31) - datetime.date(1970, 1, 1)).days
    assert unscaled(read_nodes(tmp_path, options, size=cells))[:2, 0].tolist() == [day, day + 1]


def test_the_order_of_day_and_month_is_asked_for_and_then_kept(tmp_path):
    with pytest.raises(ValueError, match=r"row 2: size '01/02/2024': .*--day-first"):
        read_nodes(tmp_path, size=["01/02/2024", "02/02/2024"])
    tables = read_nodes(tmp_path, {"day_first": True}, size=["01/02/2024", "02/02/2024"])
    assert np.diff(unscaled(tables)[:2, 0]) == 1
    later = read_for_model(tmp_path / "edges.csv", tmp_path / "nodes.csv", tables.vocabulary, labelled=False)
    assert later.data.x.equal(tables.data.x)


def test_categories_and_gaps_in_training_and_later(tmp_path):
    tables = read_nodes(tmp_path, colour=["red", "NA", None, "red"], size=["1", "3", "", "n/a"])
    assert tables.data.x[:4].tolist() == [[0, 1, -1, 0], [1, 0, 1, 0], [0, 0, 0, 1], [0, 1, 0, 1]]
    assert {"  colour -> categories", "  size -> number, with gaps"} < set(tables.report)
    (tmp_path / "nodes.csv").write_text("size,Colour,id\n5,RED,n1\n,mauve,n0\n")
    with pytest.warns(UserWarning, match="such as 'mauve', in 1 rows"):
        later = read_for_model(tmp_path / "edges.csv", tmp_path / "nodes.csv", tables.vocabulary, labelled=False)
    assert later.data.x.tolist() == [[0, 1, 3, 0], [0, 0, 0, 1]]


def test_a_quantity_is_centred_even_among_mostly_zero_columns(tmp_path):
    x = read_nodes(tmp_path, town=[f"t{i}" for i in range(30)], size=[2020, 2022]).data.x
    assert (x[:2, 0].tolist(), x[:, 1:].unique().tolist()) == ([-1, 1], [0, 1])


ORDER = np.random.default_rng(0).permutation(120).tolist()


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("Unnamed: 0", [0, 1]),
        ("n", range(1, 61)),
        ("other", ORDER),
        ("holes", [*ORDER[:57], None, None, None]),
        ("account", [1000 * value for value in sorted(ORDER)]),
        ("facebookId", [10**9 * value for value in ORDER]),
        ("name", [f"user {value}" for value in ORDER]),
        ("fold", [0, 1]),
        ("test_mask", [True, False]),
        ("class_name", ["x", "y", "z"]),
        ("class_number", [5, 2, 9]),
        ("remark", ["checked"]),
    ],
)
def test_bookkeeping_is_no_feature_unless_asked_for(tmp_path, name, cells):
    tables = read_nodes(tmp_path, **{name: cells})
    assert content(tables) == content(read_nodes(tmp_path))
    assert any(line.startswith(f"  {name} -> not used") for line in tables.report)
    assert len(read_nodes(tmp_path, {"categorical": [name]}, **{name: cells}).vocabulary.features) == 2


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("income", [1000 * value + 7 for value in ORDER], "number"),
        ("paid", [3, 5], "number"),
        ("valid", [True, False], "number"),
        ("body_mass_index", [value / 7 for value in ORDER], "number"),
        ("wears_mask", [True, False], "number"),
        ("country_id", [44, 49], "category"),
        ("zip", ["02134", "10001"], "category"),
    ],
)
def test_what_only_looks_like_bookkeeping_is_kept(tmp_path, name, cells, kind):
    assert {f.column: f.kind for f in read_nodes(tmp_path, **{name: cells}).vocabulary.features}[name] == kind


def test_a_lone_column_that_could_be_ids_is_asked_about(tmp_path):
    with pytest.raises(ValueError, match="size has another whole number in every row"):
        read_nodes(tmp_path, size=[1000 * value for value in ORDER])
    assert read_nodes(tmp_path, {"numeric": ["size"]}, size=ORDER).data.num_features == 1


@pytest.mark.parametrize(
    "columns", [{"train_mask": [1, 0, 0, 0], "is_test": [False, True] * 2}, {"Set": ["Train", "test", None, "test"]}]
)
def test_a_split_under_other_names(tmp_path, columns):
    data = read_nodes(tmp_path, **columns).data
    assert (data.train_mask.tolist(), data.test_mask.tolist()) == ([True, False, False, False] * 15, [False, True] * 30)
    assert data.num_features == 1


@pytest.mark.parametrize(
    ("cells", "options", "classes", "y"),
    [
        ([1, -1], {}, ["-1", "1"], [1, 0]),
        ([-2, -1, 0, 1, 2], {}, ["-2", "-1", "0", "1", "2"], [0, 1, 2, 3, 4]),
        ([0, 1, 2, -1], {}, ["0", "1", "2"], [0, 1, 2, -1]),
        ([1, -1, -999], {}, ["-1", "1"], [1, 0, -1]),
        ([0.0, 1.0, -100.0, np.nan], {}, ["0.0", "1.0"], [0, 1, -1, -1]),
        (["1", "2", "unknown", "NA"], {}, ["1", "2"], [0, 1, -1, -1]),
        (["b", "a", "?", "n/a", "-1"], {}, ["a", "b"], [1, 0, -1, -1, -1]),
        (["EU", "NA"], {"unlabelled": [""]}, ["EU", "NA"], [0, 1]),
        ([-1, 0, 1], {"unlabelled": [""]}, ["-1", "0", "1"], [0, 1, 2]),
        ([-1.0, 0.0, 1.0], {"unlabelled": ["-1"]}, ["0.0", "1.0"], [-1, 0, 1]),
        (["0.5", "-1", "-2", "NA"], {}, None, [0.5, -1, -2, np.nan]),
        (ORDER, {}, None, ORDER[:60]),
        ([3, 4], {"task": "regression"}, None, [3, 4]),
    ],
)
def test_labels_are_read_as_they_are_meant(tmp_path, cells, options, classes, y):
    tables = read_nodes(tmp_path, options, label=cells)
    assert tables.vocabulary.classes == classes
    np.testing.assert_array_equal(tables.data.y[: len(y)], y)
    later = read_for_model(tmp_path / "edges.csv", tmp_path / "nodes.csv", tables.vocabulary, labelled=True)
    np.testing.assert_array_equal(later.data.y, tables.data.y)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([0, 1, -1], "row 4: label '-1': .*--unlabelled"),
        ([0, 1, 255], "row 4: label '255': .*--unlabelled"),
        ([0.5, 1.5, -999], "row 4: label '-999.0': .*--unlabelled"),
        ([-2, 0, 2], "row 2: label '-2': .*--unlabelled"),
        ([-1, *range(59)], "row 2: label '-1': .*--unlabelled"),
        (["a", "?"], "has only 'a'"),
        ([1, -100], "has only '1'"),
        ([*map(str, range(59)), "about 3"], "row 61: label 'about 3': expected a number"),
        ([f"item {at}" for at in range(60)], "60 different values"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, cells, message):
    with pytest.raises(ValueError, match=message):
        read_nodes(tmp_path, label=[float(cell) for cell in cells] if 0.5 in cells else cells)


def test_many_whole_numbers_are_classes_only_if_they_are_numbered_as_such(tmp_path):
    def labelled(first):
        return "id,label\n" + "".join(f"{i},{first + i % 30}\n" for i in range(300))

    assert len(read(tmp_path, labelled(0), "0,1").vocabulary.classes) == 30
    with pytest.raises(ValueError, match="--task regression"):
        read(tmp_path, labelled(18), "0,1")


def test_typed_parquet_columns(tmp_path):
    read(tmp_path, edges="7,NA")
    columns = {"born": [datetime.date(1970, 1, 3), datetime.date(1970, 1, 5)], "flag": [True, False]}
    frame = pl.DataFrame({"id": ["7", "NA"], **columns, "vector": [[1.0, 2.0], [3.0, 6.0]], "label": [0, 1]})
    frame.write_parquet(tmp_path / "nodes.parquet")
    tables = read_for_training(tmp_path / "edges.csv", tmp_path / "nodes.parquet")
    assert unscaled(tables).tolist() == [[2, 1, 1, 2], [4, 0, 3, 6]]
