"""The timing workload. It shares no code with train.py."""

import ast
import bisect
import csv
import heapq
import html.parser
import pprint
import string
from collections.abc import Iterable, Iterator


class Tree:
    def __init__(self, key: int) -> None:
        self.key = key
        self.children: list[Tree | None] = [None, None]

    def insert(self, key: int) -> None:
        side = key > self.key
        child = self.children[side]
        if child is None:
            self.children[side] = Tree(key)
        else:
            child.insert(key)

    def __iter__(self) -> Iterator[int]:
        left, right = self.children
        yield from left or ()
        yield self.key
        yield from right or ()


def distances(size: int) -> dict[tuple[int, int], int]:
    best: dict[tuple[int, int], int] = {}
    frontier = [(0, (0, 0))]
    while frontier:
        spent, (x, y) = heapq.heappop(frontier)
        if (x, y) not in best:
            best[x, y] = spent
            for u, v in (x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1):
                if 0 <= u < size and 0 <= v < size:
                    heapq.heappush(frontier, (spent + 1 + (u * 31 + v * v) % 9, (u, v)))
    return best


def orbit(steps: int) -> float:
    x, y, dx, dy = 1.0, 0.0, 0.0, 1.1
    for _ in range(steps):
        pull = -0.001 / (x * x + y * y) ** 1.5
        dx, dy = dx + x * pull, dy + y * pull
        x, y = x + dx * 0.001, y + dy * 0.001
    return round(x, 6)


class Table(html.parser.HTMLParser):
    def __init__(self, rows: Iterable[str]) -> None:
        super().__init__()
        self.cells: dict[str, list[int]] = {}
        for row in rows:
            self.feed(row)

    def handle_data(self, data: str) -> None:
        name, _, number = data.partition("&")
        bisect.insort(self.cells.setdefault(name.lower(), []), int(number or 0))


tree = Tree(5000)
for i in range(9000):
    tree.insert(i * 7919 % 10007)
print("tree", sum(key * rank for rank, key in enumerate(tree)))
print("grid", max(distances(75).items(), key=lambda item: item[1]), orbit(50000))

lines = [f'{i},"Part {i * 37 % 211:03x}, {string.ascii_letters[i % 52]}",{i * i % 997}' for i in range(1800)]
row = string.Template("<tr class='r$id'><td>$name&amp;$price</td></tr>")
table = Table(row.substitute(id=id_, name=name, price=price) for id_, name, price in csv.reader(lines))
listing = pprint.pformat(table.cells, width=50)
print("markup", len(listing), ast.literal_eval(listing) == table.cells)
print("syntax", len(ast.unparse(ast.parse(listing))))
