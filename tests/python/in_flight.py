"""Finds machine code that overwrites the registers from which a wgmma may still be reading its A.

ptxas neither prevents nor reports that, and a wrong result then depends on timing.
"""

import re

MOST_GROUPS = 4
NO_RESULT = re.compile(r"(ST|RED|BRA|BRX|R2UR|R2P|[A-Z]*SETP|CALL|RET|WARPSYNC|BAR|NANOSLEEP|UTMA|UBLK)")


def written(instruction):
    opcode, *operands = re.split(r",? ", re.sub(r"^@\S+ ", "", instruction))
    first = re.fullmatch(r"R(\d+)", operands[opcode.startswith("SHFL")]) if operands else None
    if not first or NO_RESULT.match(opcode):
        return set()
    is_quad = ".128" in opcode or re.match(r"HMMA|LDSM.*\.4", opcode)
    count = 4 if is_quad else 2 if re.search(r"\.64|WIDE|^CS2R$|^D[A-Z]|LDSM.*\.2", opcode) else 1
    return set(range(int(first[1]), int(first[1]) + count))


def after(instruction, groups):
    """`groups` has the registers of each group in flight, and then those of the open one."""
    if instruction.startswith("HGMMA"):
        if a := re.match(r"\S+ R\d+, R(\d+)", instruction):
            groups = (*groups[:-1], groups[-1] | frozenset(range(int(a[1]), int(a[1]) + 4)))
        if "gsb0" in instruction:
            oldest = frozenset().union(*groups[: 1 - MOST_GROUPS])
            groups = (oldest, *groups[1 - MOST_GROUPS :], frozenset())
    elif pending := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\d)", instruction):
        groups = groups[-1 - int(pending[1]) :]
    return groups


def hazards(code):
    """`code` maps addresses to instructions. Every path is followed, whether or not it can be taken."""
    found, seen, ahead = set(), set(), [(0, (frozenset(),))]
    while ahead:
        address, groups = state = ahead.pop()
        if state in seen or address not in code:
            continue
        seen.add(state)
        instruction = code[address]
        if any(written(instruction) & group for group in groups if group):
            found.add(f"{address:x}: {instruction}")
        groups = after(instruction, groups)
        if re.search(r"\bBRA\b", instruction):
            ahead.append((int(instruction.split()[-1], 16), groups))
        if not re.fullmatch(r"EXIT|BRA 0x\w+", instruction):
            ahead.append((address + 16, groups))
    return sorted(found)
