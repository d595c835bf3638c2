"""`graphadv evaluate`."""

from argparse import Namespace

from matplotlib.backend_bases import FigureCanvasBase

from graphadv import evaluate
from graphadv.cli.inputs import read_run
from graphadv.cli.outputs import check_output
from graphadv.cli.splits import read_split, to_rows, to_score
from graphadv.storage.files import replacing


def run(options: Namespace) -> None:
    endings = [f".{kind}" for kind in FigureCanvasBase.get_supported_filetypes()]
    check_output(options.out, options, endings)
    if missing := [path for path in options.graphs if not path.is_file()]:
        raise ValueError(f"--graphs names {missing[0]}, which is no file")
    given = read_split(options.split)
    result, data, tables = read_run(options, labelled=True)
    own = result.notes.get("split")
    split = to_score(own, tables, given) if own and tables else to_rows(given, tables)
    if tables and split is None and "test_mask" not in data:
        raise ValueError("this model does not record its test nodes; name them with --split, or train it again")
    chosen = {name: getattr(options, name) for name in ("attacks", "budgets") if name in options}
    as_trained = {name: result.settings[name] for name in ("seed", "fold", "task", "metric")}
    graphs = {str(path): path for path in options.graphs}
    report = evaluate(result.model, data, graphs=graphs, split=split, **as_trained, **chosen)
    print(report)
    if options.out is not None:
        check_output(options.out, options)  # it may have appeared meanwhile
        with replacing(options.out) as partial:
            report.plot(partial)
