"""One share of a run, chosen in the same way on every machine."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass

import pytest

from onnxconform.core.errors import UsageError
from onnxconform.results.journal import Plan
from onnxconform.results.records import Key


@dataclass(frozen=True)
class Shard:
    number: int = 1
    count: int = 1

    @classmethod
    def parse(cls, written: str) -> Shard:
        parts = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", written)
        if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
            raise UsageError(f"unknown shard {written!r}; write 2/8 for the second of eight")
        return cls(int(parts[1]), int(parts[2]))

    def take(
        self, items: list[pytest.Item], keys: Mapping[pytest.Item, Key]
    ) -> tuple[list[pytest.Item], Plan]:
        """Cases are dealt out in turn, so slow topics are spread evenly and work can be shared."""
        # A test that does not use `conform` has no key, but still belongs to exactly one shard.
        units = {item: ("", item.nodeid, "") for item in items}
        units |= {item: (t.exporter, case, str(t.at_home)) for item, (case, t) in keys.items()}
        cases = sorted({unit[:2] for unit in units.values()})
        hands = {case: number % self.count for number, case in enumerate(cases)}
        dealt = sorted(set(units.values()), key=lambda unit: (hands[unit[:2]], unit))
        # A case is split where that evens out the shares.
        each, spare = divmod(len(dealt), self.count)
        start, end = (n * each + min(n, spare) for n in (self.number - 1, self.number))
        own = set(dealt[start:end])
        taken = [item for item in items if units[item] in own]
        everything = "\n".join(sorted({f"{case} {target}" for case, target in keys.values()}))
        selection = hashlib.sha256(everything.encode(errors="replace")).hexdigest()[:16]
        results = len({keys[item] for item in taken if item in keys})
        return taken, Plan(selection, self.number, self.count, results)
