import json
import os
import subprocess
import sys
from dataclasses import replace

import fusewright as fw
import pytest
import torch
from fusewright import _check
from fusewright.__main__ import _main as main
from fusewright.bench import _workloads


@pytest.fixture
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_importing_needs_no_gpu_and_starts_no_cuda():
    program = (
        "import fusewright, torch; assert not torch.cuda.is_initialized(); fusewright.silu(torch.ones(1))"
    )
    subprocess.run(
        [sys.executable, "-c", program], check=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    )


@pytest.mark.usefixtures("_no_gpu")
class TestWithoutGpu:
    def test_info(self, capsys):
        assert main(["info"]) == 0
        output = capsys.readouterr().out
        assert fw.__version__ in output
        assert "sm_" in output
        assert "stock PyTorch" in output

    def test_check_does_not_claim_success(self, capsys):
        assert main(["check"]) == 2
        assert "No kernel was checked" in capsys.readouterr().out

    def test_bench_runs_the_headline_rows_on_stock(self, capsys):
        assert main(["bench", "--json"]) == 0
        output = capsys.readouterr()
        assert "No kernel can be timed" in output.err
        rows = json.loads(output.out)["rows"]
        assert [row["name"] for row in rows] == [workload.name for workload in _workloads.HEADLINE]
        assert all(
            row["routes"] == ["stock"] and row["gpu_us"] is None and row["call_us"] > 0 for row in rows
        )

    def test_bench_filters_rows(self, capsys):
        assert main(["bench", "gel*"]) == 0
        assert "rnn_cell" not in capsys.readouterr().out
        assert main(["bench", "nothing"]) == 2

    def test_a_wrong_row_prints_no_time(self, capsys, monkeypatch):
        wrong = replace(_workloads.SMALL[2], run=lambda ops, x: ops.gelu(x, "tanh" if ops is fw else "none"))
        monkeypatch.setattr(_workloads, "SMALL", (wrong,))
        assert main(["bench", "gelu"]) == 1
        (line,) = (line for line in capsys.readouterr().out.splitlines() if "WRONG" in line)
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
