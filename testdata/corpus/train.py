"""The training workload. It touches many parts of CPython; time.py is the one to measure."""

import collections
import dataclasses
import datetime
import difflib
import fractions
import functools
import io
import itertools
import json
import pickle
import random
import re
import struct
import textwrap
import tokenize
from collections.abc import Iterator

dice = random.Random(7)
words = ["".join(dice.choices("etaoinshrdlu", k=dice.randint(2, 8))) for _ in range(9000)]
text = " ".join(words)
print("words", collections.Counter(words).most_common(2), len(set(words) & {w[::-1] for w in words}))
print("patterns", len(re.findall(r"\b(\w)\w*\1\b", text)), len(re.sub(r"[aeiou]+", lambda m: m[0].upper(), text)))
print("wrapping", len(textwrap.wrap(text, 60)), difflib.SequenceMatcher(None, text[:2500], text[900:3400]).ratio())


@dataclasses.dataclass(order=True)
class Account:
    balance: float
    owner: str

    def withdraw(self, amount: float, *, fee: float = 0.5) -> None:
        if amount > self.balance:
            raise ValueError(f"{self.owner} lacks {amount - self.balance:.2f}")
        self.balance -= amount + fee

    @property
    def label(self) -> str:
        return f"{self.owner.title():>10}"


class Savings(Account):
    def withdraw(self, amount: float, *, fee: float = 0.5) -> None:
        super().withdraw(amount, fee=fee * 2)


accounts = [(Savings if i % 3 else Account)(dice.uniform(0, 900), word) for i, word in enumerate(words[:3000])]
refused = 0
for _ in range(25000):
    try:
        dice.choice(accounts).withdraw(dice.randrange(120))
    except ValueError as problem:
        refused += len(str(problem))
print("objects", refused, sorted(accounts, key=lambda it: (it.label, it.balance))[5])

records = [dataclasses.asdict(account) for account in accounts]
print("formats", json.loads(json.dumps(records, indent=1)) == pickle.loads(pickle.dumps(records)))
print("bytes", sum(sum(struct.unpack("<2H", struct.pack("<I", i * i))) for i in range(9000)), text.encode().count(b"th"))
days = (datetime.date(2000, 1, 1) + datetime.timedelta(i * 3) for i in range(5000))
print("dates", {day: len(list(run)) for day, run in itertools.groupby(sorted(d.weekday() for d in days))})
print("numbers", len(str(sum(fractions.Fraction(1, n) for n in range(1, 1200)))), pow(3, 5000, 10**40 + 1))


def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.cache
def partitions(n: int, largest: int) -> int:
    return 1 if n == 0 else sum(partitions(n - k, k) for k in range(1, min(n, largest) + 1))


def primes(limit: int) -> Iterator[int]:
    sieve = [True] * limit
    for n in range(2, limit):
        if sieve[n]:
            yield n
            multiple = n * n
            while multiple < limit:
                sieve[multiple] = False
                multiple += n


def product(a: list[list[float]], b: list[list[float]]) -> list[list[float]]:
    return [[sum(x * y for x, y in zip(row, column, strict=True)) for column in zip(*b, strict=True)] for row in a]


matrix = [[(i ^ j) / 7 for j in range(45)] for i in range(45)]
print("loops", fibonacci(24), partitions(70, 70), max(primes(120000)), product(matrix, matrix)[3][4])

with open(__file__, encoding="utf-8") as file:
    source = file.read()
for _ in range(5):
    tokens = sum(1 for _ in tokenize.generate_tokens(io.StringIO(source).readline))
    code = compile(source, "train", "exec")
print("compiler", tokens, len(code.co_consts))
