"""What the compiler made of the kernels, for every architecture in the build."""

import os
import re
import subprocess
from pathlib import Path

import in_flight
import pytest
from cmake_projects import cuda_tool, output_of
from fusewright._native import extension

LIBRARY = Path(extension.__file__).parent / "lib" / "libfusewright.so.2"


@pytest.fixture(scope="module")
def listings():
    """(architecture, mangled name, instructions by address) for each kernel."""
    tools = cuda_tool("cuobjdump"), cuda_tool("nvdisasm")
    assert all(tools), "cuobjdump and nvdisasm are needed: pip install 'fusewright[test]'"
    environment = {**os.environ, "NVDISASM_PATH": str(Path(tools[1]).parent)}
    dump = subprocess.run(
        [tools[0], "--dump-sass", LIBRARY], capture_output=True, text=True, check=True, env=environment
    )
    found = []
    for architecture, code in re.findall(r"code for (sm_\w+)(.*?)(?=code for sm_|\Z)", dump.stdout, re.S):
        for function in code.split("Function : ")[1:]:
            lines = re.findall(r"^\s+/\*([0-9a-f]+)\*/\s+(.*?) *;", function, re.M)
            found.append((architecture, function.split()[0], {int(at, 16): line for at, line in lines}))
    return found


@pytest.fixture(scope="module")
def kernels(listings):
    """The same with a list of opcodes."""
    return [
        (architecture, name, [line.split()[line.startswith("@")] for line in code.values()])
        for architecture, name, code in listings
    ]


def test_every_architecture_has_code(kernels):
    built = {name.removesuffix("a") for name in extension.architectures().split() if name.startswith("sm_")}
    assert {architecture.removesuffix("a") for architecture, _, _ in kernels} == built


def test_names_say_fusewright(kernels):
    assert all("fusewright" in name for _, name, _ in kernels)


def test_no_register_is_spilled(kernels):
    """Up to Hopper. Whether the few spills on later cards cost more than lower occupancy is not known."""
    spills = [
        (architecture, name) for architecture, name, code in kernels if any(i.startswith("STL") for i in code)
    ]
    assert not [spill for spill in spills if not re.match(r"sm_1\d\d", spill[0])]


def test_no_operand_of_wgmma_is_overwritten_in_flight(listings):
    multiply, wait = "HGMMA.64x32x8.F32.TF32 R24, R4, gdesc[UR4], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x{}"
    for pending in (0, 1):
        loop = ["LDS.128 R4, [R2]", multiply, wait.format(pending), "@P0 BRA 0x0", "EXIT"]
        assert len(in_flight.hazards({16 * i: line for i, line in enumerate(loop)})) == pending
    for _, name, code in listings:
        if any("HGMMA" in line for line in code.values()):
            assert not in_flight.hazards(code), name


def test_wgmma_is_not_serialised(kernels):
    """Short of registers, ptxas waits after each one, and says so only in passing."""
    for _, name, code in kernels:
        if "HGMMA" in " ".join(code) and "correlation_kernel" not in name:  # whose groups have one each
            assert re.search(r"HGMMA\S* ((?!WARPGROUP.DEPBAR)\S+ )*HGMMA", " ".join(code)), name


def test_no_file_has_constant_memory():
    """It would add to every launch of that file's kernels."""
    usage = output_of(cuda_tool("cuobjdump"), "-res-usage", LIBRARY)
    assert "CONSTANT[0]" in usage  # the parameters
    assert "CONSTANT[3]" not in usage


def test_no_floating_point_atomics(kernels):
    assert not [
        name for _, name, code in kernels if any(re.match(r"(RED|ATOM)\w*\..*F(16|32)", i) for i in code)
    ]


def test_every_kernel_waits_for_the_one_before(kernels):
    for architecture, name, code in kernels:
        if int(re.search(r"\d+", architecture)[0]) >= 90 and "probe_kernel" not in name:
            assert "ACQBULK" in code, name
            # Such loads may be moved above the wait.
            assert not any(i.startswith("LDG") and "CONSTANT" in i for i in code), name


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("sm80.*gemm_kernel", ["HMMA", "LDGSTS.E.BYPASS.128"]),
        ("fma_gemm_kernel", ["FFMA", "LDS.128", "LDGSTS"]),
        ("single_tile_gemm_kernel", ["HGMMA", "UTMALDG"]),
        ("inline_split_gemm_kernel", ["HGMMA", "LDG.E.128", "STS.128"]),
        ("register_fed_gemm_kernel", ["HMMA", "LDG.E.*(64|128)"]),
        ("half_gemm_kernel", ["HGMMA", "UTMALDG", "USETMAXREG", "STSM"]),
        ("float_gemm_kernel", ["HGMMA", "UBLKCP", "USETMAXREG"]),
        ("float_gemm_kernel.*PrecisionE0", ["HGMMA", "DMMA"]),
        ("tiled_conv_kernel", ["HMMA", "LDSM", "LDGSTS.E.BYPASS.128"]),
        ("activation_kernel.*Li[48]E.*Formula", ["LDG.E.128", "STG.E.128"]),
        ("dot_gemm_kernel.*Lb1E", ["LDG.E.128"]),
        ("_norm_kernel.*(Li8E|IfLi4E)", ["LDGSTS.E.BYPASS.128", "STG.E.128"]),
        ("resident_conv_kernel", ["HGMMA", "UBLKCP"]),
        ("persistent_rnn_kernel.*Lb1EEE", ["HMMA", "LDGSTS"]),
        ("direct_conv_kernel", ["HGMMA", "UTMALDG", "LDS.128", "STG.E.128"]),
        ("grid_rnn_kernel", ["HMMA", "LDG.E.128.STRONG.GPU", "USETMAXREG"]),
        ("hopper_conv_kernel", ["HGMMA", "UBLKCP", "USETMAXREG"]),
        ("[0-9]weight_gradient_kernel|plane_gradient_kernel", ["HMMA", "LDGSTS.E.BYPASS.128"]),
    ],
)
def test_expected_instructions(kernels, pattern, wanted):
    matching = [(name, code) for _, name, code in kernels if re.search(pattern, name)]
    if {"HGMMA", "USETMAXREG"} & {*wanted} and "sm_90a" not in extension.architectures():
        pytest.skip("this build has no Hopper kernels")
    assert matching
    for name, code in matching:
        for prefix in wanted:
            assert any(re.match(prefix, instruction) for instruction in code), (name, prefix)
