"""The text of random functions that branch, loop and jump on tensors, and always end."""

import random
from itertools import count
from textwrap import indent

VALUES = ["ops.sin({a}) * {b}", "ops.tanh({a} + n * 0.3)", "{a} * 0.7 - {b}[n % 3]", "helper({a})"]
HEAD = """\
from mstrain import ops

def helper(x):
    if x[1] > x[2] + 0.01:
        return ops.cos(x)
    return x * 0.9

def function(x):
    y, z, n = x * 0.5, ops.cos(x), 0
"""


def program(seed):
    rng, numbers = random.Random(seed), count()

    def name():
        return rng.choice("xyz")

    def test(depth=0):
        kind = rng.randrange(8 if depth < 2 else 5)
        if kind < 4:
            return f"{name()}[{rng.randrange(3)}] {rng.choice('<>')} {rng.uniform(-0.5, 1):.3f}"
        if kind == 4:
            return f"n % 2 == {rng.randrange(2)}"
        joined = f"({test(depth + 1)} {rng.choice(['and', 'or'])} {test(depth + 1)})"
        return f"not {joined}" if kind == 5 else joined

    def value():
        plain = rng.choice(VALUES).format(a=name(), b=name())
        return f"{plain} if {test(2)} else {name()}" if rng.random() < 0.15 else plain

    def block(depth, in_loop):
        lines = [statement(depth, in_loop) for _ in range(rng.randint(1, 2) + 2 * (not depth))]
        return indent("".join(lines), "    ")

    def statement(depth, in_loop):
        kind, own = rng.randrange(9 if depth < 2 else 5), f"i{next(numbers)}"
        if kind < 2:
            return f"{name()} = {value()}\n"
        if kind == 2:
            return "n += 1\n"
        if kind < 5:
            jump = rng.choice(["break", "continue"] * in_loop + [f"return {value()}"])
            return f"if {test()}:\n    {jump}\n"
        other = f"else:\n{block(depth + 1, in_loop)}" if rng.random() < 0.4 else ""
        if kind < 7:
            return f"if {test()}:\n{block(depth + 1, in_loop)}{other}"
        if kind == 7:
            start = f"{own} = 0\nwhile {own} < 3 and {test()}:\n    {own} += 1\n"
            return f"{start}{block(depth + 1, True)}{other}"
        items = rng.choice(["range(3)", f"range({name()}.argmax() + 1)", "(1, 2)"])
        return f"for {own} in {items}:\n    n += {own}\n{block(depth + 1, True)}{other}"

    return f"{HEAD}{block(0, False)}    return x + y * z + n\n"
