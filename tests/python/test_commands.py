import json
import os
import re
import subprocess
import sys

import fusewright as fw
import pytest
import torch
from fusewright import _check
from fusewright.__main__ import _main as main
from fusewright._accuracy import as_tuple
from fusewright_bench import _shapes, _sweep, _workloads
from fusewright_bench._chart import draw_chart
from fusewright_bench._measure import Measurement
from support import on_an_h100


def without_gpu(*arguments, before=""):
    """In a process of its own, since one that has started CUDA cannot lose its GPU."""
    program = f"{before}\nimport sys, fusewright.__main__ as command; sys.exit(command._main(sys.argv[1:]))"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, env=environment
    )


def test_random_shapes_are_seeded_and_cover_every_family():
    first, again, other = ([row.description for row in _shapes.random_rows(60, seed)] for seed in (0, 0, 1))
    assert first == again != other
    assert len({row.name for row in _shapes.random_rows(6, 0)}) == 5


@pytest.mark.parametrize("workload", _workloads.CONVOLUTIONS, ids=lambda workload: workload.name)
def test_each_convolutions_row_is_planned(workload):
    measurement = Measurement(workload, "meta")
    inputs = measurement.inputs()
    with on_an_h100(), fw.strict(), fw.record():
        ours = as_tuple(measurement.ours(*inputs))
    assert [t.shape for t in ours] == [t.shape for t in as_tuple(measurement.stock(*inputs))]


def test_the_sweep_reports_slow_and_wrong_shapes():
    samples = [
        _sweep.Sample("product", "fast", ["gemm"], False, None, 1.0, 8.0),
        _sweep.Sample("product", "slow", ["stock"], True, None, 2.0, 1.0),
        _sweep.Sample("product", "broken", ["gemm"], False, "NaN"),
    ]
    lines = [line.split() for line in _sweep.format_summary(samples).splitlines()]
    assert ["product", "2", "2.00x", "50%", "0.50x", "slow"] in lines
    assert "1 of 2 shapes use stock" in _sweep.format_summary(samples)
    assert ["WRONG", "broken:", "NaN"] in lines


def test_the_chart_shows_each_speedup(tmp_path):
    pytest.importorskip("matplotlib")
    draw_chart({"gelu": 1.05, "linear": 4.87}, "Speed-up", tmp_path / "chart.svg")
    assert all(text in (tmp_path / "chart.svg").read_text() for text in ("gelu", "1.05", "linear", "4.87"))


@pytest.mark.parametrize(
    "arguments",
    [["--sweep", "5", "gelu"], ["--chart", "chart.doc"], ["--models", "nothing"], ["--values", "--compile"]],
)
def test_bench_refuses(arguments, capsys):
    assert main(["bench", *arguments]) == 2
    assert not capsys.readouterr().out


WRONG_ROW = """
import dataclasses, fusewright as fw, fusewright_bench._workloads as rows
run = lambda ops, x: ops.gelu(x, "tanh" if ops is fw else "none")
rows.SMALL = (dataclasses.replace(rows.SMALL[2], run=run),)
"""


class TestWithoutGpu:
    def test_info(self):
        result = without_gpu("info")
        assert result.returncode == 0
        assert all(text in result.stdout for text in (fw.__version__, "sm_", "enable()", "stock PyTorch"))

    def test_check_does_not_claim_success(self):
        result = without_gpu("check")
        assert result.returncode == 2
        assert "No kernel was checked" in result.stdout

    def test_bench_runs_the_headline_rows_on_stock(self):
        result = without_gpu("bench", "--json")
        assert result.returncode == 0
        assert "No kernel can be timed" in result.stderr
        rows = json.loads(result.stdout)["rows"]
        assert [row["name"] for row in rows] == [workload.name for workload in _workloads.HEADLINE]
        assert all(
            row["routes"] == ["stock"] and row["gpu_us"] is None and row["call_us"] > 0 for row in rows
        )

    def test_bench_filters_rows(self):
        result = without_gpu("bench", "gel*")
        assert (result.returncode, "gelu" in result.stdout, "rnn_cell" in result.stdout) == (0, True, False)
        assert without_gpu("bench", "nothing").returncode == 2

    def test_a_wrong_row_prints_no_time(self):
        result = without_gpu("bench", "gelu", before=WRONG_ROW)
        assert result.returncode == 1
        (line,) = (line for line in result.stdout.splitlines() if "WRONG" in line)
        assert not any(character.isdigit() for character in line)


@pytest.mark.gpu
class TestOnTheGpu:
    def test_info(self, capsys):
        assert main(["info"]) == 0
        assert torch.cuda.get_device_name() in capsys.readouterr().out

    def test_check(self):
        assert main(["check"]) == 0

    def test_check_fails_on_a_mismatch(self, capsys, monkeypatch):
        monkeypatch.setattr(
            _check, "cases", lambda dtype: [_check.Case("silu", (torch.randn(999, device="cuda"),))]
        )
        monkeypatch.setattr(fw, "silu", fw.gelu)
        assert main(["check"]) == 1
        assert "WRONG silu" in capsys.readouterr().out

    def test_bench(self, capsys):
        assert main(["bench", "gelu", "--json"]) == 0
        (row,) = json.loads(capsys.readouterr().out)["rows"]
        assert row["routes"] == ["activation_vector"]
        assert min(row["gpu_us"], row["floor_us"], row["peer_gpu_us"]["eager"]) > 0

    def test_values(self, capsys):
        assert main(["bench", "--values", "matmul_256", "small_fp16", "--json"]) == 0
        product, convolution = json.loads(capsys.readouterr().out)["rows"]
        assert {"normal", "triangles", "near 1e-36", "all NaN"} <= set(product["gpu_us"])
        assert min(convolution["gpu_us"]["one NaN weight"]) > 0

    def test_wrong_values_print_no_time(self, capsys, monkeypatch):
        monkeypatch.setattr(fw, "matmul", lambda a, b, matmul=fw.matmul: matmul(a, b).nan_to_num())
        assert main(["bench", "--values", "matmul_256"]) == 1
        assert re.search(r"^all NaN +WRONG$", capsys.readouterr().out, re.M)

    def test_models(self, capsys):
        assert main(["bench", "--models", "host_ode"]) == 0
        assert re.search(r"^host_ode +enable .*x +stock", capsys.readouterr().out, re.M)

    def test_spellings(self, capsys):
        assert main(["bench", "--spellings", "linear_swish", "--json"]) == 0
        (row,) = json.loads(capsys.readouterr().out)["rows"]
        assert row["operations"]["compile + enable"] == row["operations"]["backend"] == ["linear"]

    def test_sweep(self, capsys):
        assert main(["bench", "--sweep", "6"]) == 0
        assert "of 6 shapes" in capsys.readouterr().out
