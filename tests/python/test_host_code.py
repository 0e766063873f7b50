"""Runs the C++ tests in tests/host, and compares the convolution's index maps with PyTorch."""

import itertools
import re
import subprocess

import pytest
import torch
from cmake_projects import TESTS, build, output_of

HOST_TESTS = [
    name
    for path in sorted(TESTS.glob("host/test_*.cpp"))
    for name in re.findall(r"^TEST\((\w+)\)", path.read_text(), re.M)
]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return build("host", tmp_path_factory.mktemp("host"))


def test_no_host_test_is_missed(programs):
    assert sorted(output_of(programs / "host_tests").split()) == sorted(HOST_TESTS)


@pytest.mark.parametrize("name", HOST_TESTS)
def test_host(programs, name):
    output_of(programs / "host_tests", name)


def test_convolution_phases_visit_what_pytorch_sums(programs):
    size, lines, expected = 7, [], []
    for kernel, stride, padding, dilation, extra in itertools.product(
        range(1, 7), range(1, 7), range(4), range(1, 5), (0, 1)
    ):
        # Sample i is an impulse at i, and channel k a kernel with only tap k.
        impulses, taps = torch.eye(size)[:, None], torch.eye(kernel)[None]
        output_padding = extra * (max(stride, dilation) - 1)
        output = torch.conv_transpose1d(
            *(t.double() for t in (impulses, taps)), None, stride, padding, output_padding, 1, dilation
        )
        lines.append(f"{size} {output.shape[2]} {kernel} {stride} {padding} {dilation}")
        expected.append(sorted(output.permute(2, 0, 1).nonzero().tolist()))

    printed = subprocess.run(
        [programs / "print_conv_map"], input="\n".join(lines), capture_output=True, text=True, check=True
    )
    for line, found, triples in zip(lines, printed.stdout.splitlines(), expected, strict=True):
        assert sorted(torch.tensor([int(word) for word in found.split()]).view(-1, 3).tolist()) == triples, (
            line
        )
