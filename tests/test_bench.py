import json

from tests.parts import sidegate


def test_the_benchmark_times_both_sides(model_arguments, folders):
    sizes = ["--rounds=1", "--new-tokens=4", "--streams=1", "--streams=3"]
    done = sidegate("bench", *model_arguments, "--gate", folders / "deep", *sizes, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [row["streams"] for row in report["results"]] == [1, 3]
    for row in report["results"]:
        assert row["speedup"] == row["tokens_per_second"] / report["baseline_tokens_per_second"]
