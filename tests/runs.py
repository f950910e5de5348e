"""Results files, written by hand."""

from onnxconform.core.target import Target
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.results.journal import Plan, ResultsWriter
from onnxconform.results.records import Record

MARKUP = (
    "</script><img src=x onerror=\"document.title='hacked'\"> <!-- [bold red]rich[/] "
    "`tick` | pipe **star** [link](x) @someone {{ 7 * 7 }} \x1b[2J\x07"
)


def record(case, verdict="pass", exporter="dynamo", opset=20, blame="exporter", **fields):
    failed = verdict not in ("pass", "skipped")
    target = Target(exporter, opset)
    return Record(case, target, Verdict(verdict), Blame(blame) if failed else None, **fields)


def write(path, *records, shard=(1, 1), planned=None, selection="all"):
    writer = ResultsWriter(path, "pytest")
    writer.follow(Plan(selection, *shard, planned or len(records)))
    for each in records:
        writer.add(each)
    writer.close()
    return str(path)
