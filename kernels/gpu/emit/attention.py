"""Flash attention. `scheduler/ir/attention.py` says what the operation means.

A workgroup takes four queries that share a head of keys, as the elements of a vector, and 64
columns of their values. For each block of 64 keys, a thread first scores one key, and then adds up
one column. The blocks of the online softmax lie at fixed positions, so a query has the same bits
in a prompt as in a decoding step.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.attention import attention_operands, heads_per_key
from ....scheduler.ir.dims import Dim, ceildiv, maximum, minimum
from ....scheduler.ir.indexing import Index, delinearize
from ....scheduler.ir.program import Block, Op, Value
from ..wgsl.elements import Elements
from ..wgsl.numbers import literal, type_of
from .kernel import Kernel

QUERIES, KEYS = 4, 64


def _segments(tensors: Sequence[Value]) -> Iterator[tuple[Value, Dim, Dim]]:
    """Each, with the tokens at which it starts and stops."""
    start: Dim = 0
    for tensor in tensors:
        yield tensor, start, (start := start + tensor.shape[-2])


class Attention(Kernel):
    threads = KEYS

    def __init__(self, body: Block, op: Op) -> None:
        super().__init__(body)
        self._op, self._operands = op, attention_operands(op.operands, op.attrs)
        *batch, heads, self._tokens, self._width = self._operands.query.shape
        key_heads, self._columns = self._operands.keys[0].shape[-3], op.result.shape[-1]
        self._group = heads_per_key(heads, key_heads) or 1
        self._length = dims.total(each.shape[-2] for each in self._operands.keys)
        self._rows, self._kind = self._tokens * self._group, type_of(op.result.dtype)
        self._grid = (*batch, key_heads, ceildiv(self._rows, QUERIES), ceildiv(self._columns, KEYS))
        self.phases = [dims.product(self._grid)]
        queries = dims.product(op.result.shape[:-1])
        self.work += 8 * queries * self._length * (self._width + self._columns)

    def write(self, elements: Elements, workgroup: Dim) -> None:
        shader, kind, dtype = elements.shader, self._kind, self._op.result.dtype
        *matrix, tile, strip = shader.split(workgroup, self._grid)
        self._matrix, self._first_row = tuple(matrix), tile * QUERIES
        column = shader.bind(shader.number(strip * KEYS + elements.thread), self._columns)
        has_column = shader.let(f"{shader.number(column)} < {shader.number(self._columns)}")
        vector = f"vec4<{kind}>"
        highest = shader.var(f"{vector}({literal(np.finfo(dtype).min, dtype)})")
        total, sums = shader.var(f"{vector}()"), shader.var(f"{vector}()")
        shares = shader.shared("shares", vector, KEYS)

        def exponentials(powers: str) -> str:
            name = shader.let(powers)
            each = (
                f"select(exp_{kind}({name}[{n}]), {kind}(1), {name}[{n}] == 0)" for n in range(4)
            )
            return shader.let(f"vec4({', '.join(each)})")

        start, stop = self._visible()
        with shader.loop(ceildiv(stop, KEYS), dims.floordiv(start, KEYS)) as block:
            first, end = block * KEYS, minimum(block * KEYS + KEYS, stop)
            scores = self._scores(elements, first + elements.thread)
            self._publish(elements, scores)
            before = shader.let(highest)
            with shader.loop(end - first) as key:
                shader.add(f"{highest} = max({highest}, {shares}[{shader.number(key)}]);")
            self._publish(elements, exponentials(f"{scores} - {highest}"))
            decay = exponentials(f"{before} - {highest}")
            shader.add(f"{total} *= {decay};", f"{sums} *= {decay};")
            for values, low, high in _segments(self._operands.values):
                keys = minimum(end, high), maximum(first, low)
                with shader.when(has_column), shader.loop(*keys) as key:
                    value = elements.element(values, (*self._matrix, key - low, column))
                    share = shader.let(f"{shares}[{shader.number(key - first)}]")
                    shader.add(f"{sums} = fma({share}, {vector}({value}), {sums});")
                    shader.add(f"{total} += {share};")

        with shader.when(has_column), shader.loop(minimum(self._rows - self._first_row, 4)) as n:
            query, at = self._query(elements, n), shader.number(n)
            value = self._divided(elements, query, *(f"{v}[{at}]" for v in (sums, total, highest)))
            self.write_epilogue(elements, self._op, (*query, column), value)

    def _publish(self, elements: Elements, vector: str) -> None:
        elements.shader.add(
            "workgroupBarrier();", f"shares[lane] = {vector};", "workgroupBarrier();"
        )

    def _row(self, number: Dim) -> Dim:
        return minimum(self._first_row + number, self._rows - 1)

    def _query(self, elements: Elements, number: Dim) -> Index:
        """The batch, the head and the token of one of the workgroup's queries."""
        row = elements.shader.bind(elements.shader.number(self._row(number)), self._rows)
        token, head = delinearize(row, (self._tokens, self._group))
        return (*self._matrix[:-1], self._matrix[-1] * self._group + head, token)

    def _visible(self) -> tuple[Dim, Dim]:
        """The range of keys that any of the queries may see."""
        attrs, past = self._op.attrs, self._length - self._tokens
        first, last = (dims.floordiv(self._row(n), self._group) + past for n in (0, QUERIES - 1))
        window = min(attrs.get("window", 0), 2**30)
        start = maximum(first - window + 1, 0) if window else 0
        stop = last + 1 if attrs.get("causal") else last + window if window else self._length
        return start, maximum(minimum(stop, self._length), 0)

    def _scores(self, elements: Elements, key: Dim) -> str:
        shader, vector, query = elements.shader, f"vec4<{self._kind}>", self._operands.query
        dots = shader.var(f"{vector}()")
        with shader.loop(ceildiv(self._width, KEYS)) as piece:
            first, end = piece * KEYS, minimum(piece * KEYS + KEYS, self._width)
            own = shader.bind(shader.number(minimum(first + elements.thread, end - 1)), self._width)
            loaded = [elements.element(query, (*self._query(elements, n), own)) for n in range(4)]
            self._publish(elements, f"vec4({', '.join(loaded)})")
            for keys, low, high in _segments(self._operands.keys):
                inside = shader.within(key - low, high - low)
                with shader.when(*inside), shader.loop(end, first, limit=self._width) as k:
                    value = elements.element(keys, (*self._matrix, key - low, k))
                    share = f"shares[{shader.number(k - first)}]"
                    shader.add(f"{dots} = fma({share}, {vector}({value}), {dots});")
        scores = shader.var(f"{vector}(-infinity_{self._kind}())")
        with shader.when(*shader.within(key, self._length)), shader.loop(QUERIES) as n:
            at = shader.number(n)
            index = (*self._query(elements, n), shader.bind(shader.number(key), self._length))
            with shader.when(*self._sees(elements, *index[-2:])):
                shader.add(f"{scores}[{at}] = {self._score(elements, index, f'{dots}[{at}]')};")
        return scores

    def _sees(self, elements: Elements, token: Dim, key: Dim) -> list[str]:
        attrs = self._op.attrs
        ahead = elements.shader.number(key - token - (self._length - self._tokens))
        conditions = [f"{ahead} <= 0"] if attrs.get("causal") else []
        if "window" in attrs:
            conditions.append(f"abs({ahead}) < {min(attrs['window'], 2**31 - 1)}")
        return conditions

    def _score(self, elements: Elements, index: Index, score: str) -> str:
        terms, kind = self._operands.terms, self._kind

        def term(name: str) -> str:
            return elements.element(terms[name], index)

        if "scale" in terms:
            score = f"{score} * {term('scale')}"
        if "softcap" in self._op.attrs:
            cap = literal(self._op.attrs["softcap"], self._op.result.dtype)
            score = f"tanh_{kind}({score} / {cap}) * {cap}"
        if "bias" in terms:
            score = f"{score} + {term('bias')}"
        if "mask" in terms:
            fill = term("fill") if "fill" in terms else f"-infinity_{kind}()"
            score = f"select({fill}, {score}, {term('mask')})"
        return score

    def _divided(self, elements: Elements, query: Index, sum: str, total: str, highest: str) -> str:
        shader, kind, terms = elements.shader, self._kind, self._operands.terms
        if "sinks" in terms:
            sink = elements.element(terms["sinks"], (*query, 0))
            top = shader.let(f"max({highest}, {sink})")
            decay = shader.let(f"exp_{kind}({highest} - {top})")
            sum, total = f"{sum} * {decay}", f"{total} * {decay} + exp_{kind}({sink} - {top})"
        total = shader.let(total)
        zeros = {"masked": f"is_zero_{kind}({total})", "nan": f"!less_{kind}({kind}(0), {total})"}
        is_zero = zeros.get(self._op.attrs.get("zeros_for", ""), "false")
        is_empty = f"{shader.number(self._length)} == 0"
        return f"select({sum} / {total}, {kind}(0), {is_zero} || {is_empty})"
