"""`graphadv evaluate`."""

from argparse import Namespace

from graphadv.attacks import evaluate
from graphadv.cli.inputs import check_free, read_run, read_split


def run(options: Namespace) -> None:
    check_free(options.out, options)
    result, data, _ = read_run(options, labelled=True)
    chosen = {name: getattr(options, name) for name in ("attacks", "budgets") if name in options}
    same_split = {name: result.settings[name] for name in ("seed", "fold", "task", "metric")}
    graphs = {str(path): path for path in options.graphs}
    report = evaluate(result.model, data, graphs=graphs, split=read_split(options), **same_split, **chosen)
    print(report)
    if options.out is not None:
        report.plot(options.out)
