"""Files that are large, cut, foreign or no valid JSON."""

import gzip
import json
import tracemalloc

import pytest

from steptop.traces import read_profile, stream
from support.exact_runs import steptop
from support.traces import SimulatedTrace

TEXT = SimulatedTrace(rank=3).run(3, layers=2).text()


@pytest.fixture(params=[97, 2**22], ids=["many chunks", "one chunk"])
def read(request, monkeypatch, tmp_path):
    monkeypatch.setattr(stream, "CHUNK_BYTES", request.param)

    def report(data):
        (path := tmp_path / "trace.json").write_bytes(
            data.encode() if isinstance(data, str) else data
        )
        return steptop("report", "--json", path)

    return report


def test_the_layout_of_the_json_does_not_matter(read):
    whole = json.loads(TEXT)
    events = [
        {**e, "args": {**e["args"], "x": [{"a": "},{"}, {"b": 1}]}} for e in whole["traceEvents"]
    ]
    expected = json.loads(read(TEXT).stdout)["ranks"]
    for text in (
        json.dumps(whole, separators=(",", ":"), sort_keys=True),
        json.dumps(dict(reversed(whole.items()))),
        json.dumps({**whole, "traceEvents": events}),
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace('"correlation"', '"memory bandwidth (GB/s)": inf, "correlation"'),
        TEXT[:-1] + ",}",
        gzip.compress(TEXT.encode()),
    ):
        run = json.loads(read(text).stdout)
        assert (run["ranks"], run["notices"]) == (expected, [])


def test_a_torch_without_kineto_writes_a_bare_list_that_starts_at_zero(read):
    events = [event for event in json.loads(TEXT)["traceEvents"] if event["pid"]]
    first = min(event["ts"] for event in events)
    bare = [
        {"name": e["name"], "ph": "X", "ts": e["ts"] - first, "dur": e["dur"], "tid": e["tid"]}
        | {"pid": "CPU functions"}
        for e in events
        if e["cat"] != "cuda_runtime"
    ]
    (loop,) = json.loads(read(json.dumps(bare)).stdout)["ranks"][0]["loops"]
    assert (loop["steps"], loop["phases"]["backward"]["host_s"]) == (3, 0.0006)
    assert "is cut short" in read(json.dumps(bare)[:-1]).stderr


def test_an_event_that_is_no_json_is_left_out_with_a_notice(read):
    text = TEXT.replace("write_log", 'a "quoted" name').replace(
        '"traceName": ""', '"INFO": ["\\d"]'
    )
    run = json.loads(read(text).stdout)
    assert (run["ranks"][0]["rank"], run["ranks"][0]["loops"][0]["steps"]) == (3, 3)
    assert "3 events that could not be read" in run["notices"][0]


def test_a_file_that_is_cut_anywhere_is_refused(read):
    packed, ends = gzip.compress(TEXT.encode()), [n + 1 for n, c in enumerate(TEXT) if c in "}]"]
    for data in (*(TEXT[:n] for n in ends[5:-1:7]), TEXT[:-1], packed[:-9], packed[:200]):
        result = read(data)
        assert result.exit_code == 2 and "is cut short" in result.stderr


@pytest.mark.parametrize(
    "data, words",
    [
        ('{"name": "package"}', "no traceEvents"),
        ("[1, 2]", "no traceEvents"),
        (gzip.compress(b"a,b\n", mtime=0), "no traceEvents"),
        (b"\x1f\x8b" + bytes(100), "gzip cannot unpack"),
        ('{"traceEvents": []}', "no operator or kernel"),
        ('{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1, "dur": 2}]}', "no operator or kernel"),
    ],
)
def test_a_foreign_file_is_refused_in_one_line(read, data, words):
    result = read(data)
    assert result.exit_code == 2 and words in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.slow
def test_memory_is_a_fraction_of_the_file(monkeypatch, tmp_path):
    monkeypatch.setattr(stream, "CHUNK_BYTES", 2**14)
    path = SimulatedTrace().run(10, layers=200).save(tmp_path / "trace.json")
    tracemalloc.start()
    try:
        assert read_profile(path, 0).steps == 10
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.45 * path.stat().st_size


def test_a_secret_in_an_annotation_is_masked(read):
    text = SimulatedTrace().run(log=50_000).text()
    shown = read(text.replace("write_log", "upload https://me:hunter2secret@host/x")).stdout
    assert "upload https://me:" in shown and "hunter2secret" not in shown
