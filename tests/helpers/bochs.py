"""Runs machine code on one of Bochs's x86 CPUs, with no operating system."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

PAGE_TABLES, CODE, DATA = 0x100000, 0x110000, 0x400000
_FIRMWARE = f"""
.code16
start:  cli
        lgdtl %cs:descriptor
        mov $0x40620, %eax      # Long addresses, SSE and XSAVE.
        mov %eax, %cr4
        mov ${PAGE_TABLES}, %eax
        mov %eax, %cr3
        mov $0xc0000080, %ecx   # Long mode.
        rdmsr
        or $0x100, %eax
        wrmsr
        mov $0x80000033, %eax
        mov %eax, %cr0
        ljmpl $8, $(0xf0000 + wide)
.code64
wide:   mov ${PAGE_TABLES}, %esi
touch:  lodsb                   # Bochs loads an image into blocks in the order of their first use.
        add $0xfff, %esi
        cmp $0x1000000, %esi
        jb touch
        mov ${DATA}, %rsp
        mov $13, %eax           # Allow all the registers that it has.
        xor %ecx, %ecx
        cpuid
        xor %ecx, %ecx
        xsetbv
        mov $ENTRY, %eax
        call *%rax
        mov ${DATA}, %esi
        mov $0xe9, %dx          # Bochs prints what goes to this port: a letter for each 4 bits.
print:  lodsb
        mov %al, %bl
        shr $4, %al
        add $0x61, %al
        out %al, %dx
        mov %bl, %al
        and $15, %al
        add $0x61, %al
        out %al, %dx
        cmp $({DATA} + COUNT), %esi
        jb print
        mov $0x8900, %dx
        mov $(0xf0000 + word), %esi
        mov $8, %ecx
        rep outsb
word:   .ascii "Shutdown"
table:  .quad 0, 0x00209b0000000000
descriptor: .word 15
        .long 0xf0000 + table
.org 0xfff0
.code16
        ljmp $0xf000, $start
.org 0x10000
"""


def run_in_bochs(cpu, objects, data, count, folder):
    """Calls `main` of some object files, with `data` at `DATA`. Gives `count` bytes from there."""
    bochs = shutil.which(os.environ.get("BOCHS", "bochs"))

    def run(*command, check=True):
        done = subprocess.run(command, cwd=folder, input=b"c\n", capture_output=True, check=check)
        return (done.stdout + done.stderr).decode(errors="replace")

    if bochs is None or cpu not in run(bochs, "--help", "cpu", check=False):
        pytest.skip(f"it needs a Bochs that has the CPU {cpu}")
    names = [f"{number}.o" for number in range(len(objects))]
    for name, code in zip(names, objects, strict=True):
        (folder / name).write_bytes(code)
    run("ld", "-N", "-z", "muldefs", f"-Ttext={CODE:x}", "-e", "main", *names, "-o", "linked")
    run("objcopy", "-O", "binary", "linked", "code")
    entry = re.search(r"(\w+) T main", run("nm", "linked"))[1]
    (folder / "rom.s").write_text(f"ENTRY = 0x{entry}\nCOUNT = {count}\n{_FIRMWARE}")
    run("as", "rom.s", "-o", "rom.o")
    run("ld", "-Ttext=0", "--oformat=binary", "-e", "0", "rom.o", "-o", "rom")

    tables = np.zeros((3, 512), np.uint64)
    tables[:2, 0], tables[2] = PAGE_TABLES + np.array([0x1003, 0x2003]), np.arange(512) << 21 | 0x83
    memory = tables.tobytes().ljust(CODE - PAGE_TABLES, b"\0") + (folder / "code").read_bytes()
    (folder / "ram").write_bytes(memory.ljust(DATA - PAGE_TABLES, b"\0") + data)
    (folder / "video").write_bytes(bytes(512))  # Bochs insists on one.
    (folder / "settings").write_text(
        f"cpu: model={cpu}, reset_on_triple_fault=0\nmegs: 32\nromimage: file=rom\n"
        f"optramimage1: file=ram, address={PAGE_TABLES:#x}\nport_e9_hack: enabled=1\n"
        "display_library: nogui\nvgaromimage: file=video\nlog: log\n"
    )
    printed = re.search(f"[a-p]{{{2 * count}}}", said := run(bochs, "-qf", "settings", check=False))
    assert printed, said + (folder / "log").read_text()[-3000:]
    nibbles = np.frombuffer(printed[0].encode(), np.uint8) - ord("a")
    return nibbles[::2] << 4 | nibbles[1::2]
