"""The one GEMM under every matmul, convolution and attention: C = A B, or C += A B.

`microkernels` is the table of multiply-add instructions, `panels` has the formats of B, and
`driver` does the rest. A *panel* is a few vectors' worth of B's columns. A *k step* is one row of
it, or for narrow integers the two or four rows that share a 32-bit word. A *tile* is the part of C
that a microkernel holds in registers: a few rows by one panel.

Each element of C adds its products one by one in the order of k, and is then added to the sum of
the earlier blocks of k. So it has the same bits whichever tile it falls in, however many rows and
columns come with it, and whether B is packed or read in place.
"""
