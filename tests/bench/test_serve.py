import json

from gears_bench.cli import main


def test_the_server_and_generate_many_are_timed_on_the_same_videos(capsys):
    small = ["--device=cpu", "--steps=3", "--frames=5", "--size=32x32", "--population=2"]
    assert main(["serve", "--searches=2", "--samples=1", "--json", *small]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["identical_videos"] == "2 of 2"
    assert [len(side["seconds"]) for side in figures["throughput"].values()] == [2, 2]
    assert list(figures["one_sample"]) == ["alone", "behind_six"]
