"""The steps of scripts/benchmark_gpu: each one reports, whatever became of those before it."""

from tests.support.commands import ROOT


def test_a_step_that_fails_or_hangs_does_not_stop_the_later_ones(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from benchmarks.gpu.figures import text_of
    from benchmarks.gpu.steps import Runner, Stage, Step

    def stage(name, share, script, figures=text_of):
        return Stage(share, [Step(name, lambda: [["sh", "-c", script]], figures)])

    stages = [
        stage("hangs", 1, "echo so far; sleep 900 & wait"),  # Its child holds the output open.
        stage("fails", 100, "echo the cause; exit 3"),
        stage("garbles", 100, "echo words", lambda finished: str(float(text_of(finished)))),
        stage("works", 100, f"cat {tmp_path}/report.txt | grep -c FAILED"),
    ]
    assert Runner(tmp_path).run(stages, seconds=301) == ["hangs", "fails", "garbles"]
    report = (tmp_path / "report.txt").read_text()
    assert report == capsys.readouterr().out
    assert all(text in report for text in ("out of time", "so far", "status 3", "the cause"))
    assert report.endswith("passed\n    3\n")
    assert (tmp_path / "fails.log").read_text().endswith("the cause\n")
