import json

from conftest import BUILD, run, succeeded

MIB = 2**20
TRACE = f"action,id,bytes\nalloc,a,{2 * MIB}\nalloc,b,{MIB}\nfree,a,\nalloc,c,{MIB}\n"


def replay(folder):
    lines = folder / "lines"
    return run(BUILD / "bin/bench_traces", "replay", folder, env={"BENCH_JSON_LINES": str(lines)})


def test_each_trace_is_a_case_however_it_was_saved(tmp_path):
    (tmp_path / "plain.csv").write_text(TRACE)
    (tmp_path / 'from "Windows"\x01.csv').write_text(TRACE + "\n", "utf-8-sig", newline="\r\n")
    succeeded(replay(tmp_path))
    cases = [json.loads(line) for line in (tmp_path / "lines").read_text().splitlines()]
    assert [(case["case"], case["ratio"]) for case in cases] == [
        ('trace.from "Windows"\x01', 0.75),
        ("trace.plain", 0.75),
    ]


def test_a_bad_line_is_named(tmp_path):
    (tmp_path / "bad.csv").write_text(TRACE + "free,a,\n")
    result = replay(tmp_path)
    assert result.returncode == 1
    assert 'bad.csv", line 6: block "a" is not live' in result.stderr
