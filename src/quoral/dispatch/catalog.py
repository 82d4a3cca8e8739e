"""The workflows that a process knows, with every version of each."""

from collections.abc import Iterable, Iterator, Mapping

from quoral.analysis.plan import Plan


class Catalog(Mapping[str, Plan]):
    """As a mapping it gives the last version of each name. Versions that have the same flow count as one."""

    def __init__(self, roots: Iterable[Plan] = ()) -> None:
        self._versions: dict[str, dict[str, Plan]] = {}
        roots = list(roots)
        for root in roots:
            self.add(_descendants(root))
        self.add(roots)

    def __getitem__(self, name: str) -> Plan:
        return next(reversed(self._versions[name].values()))

    def __contains__(self, name: object) -> bool:
        return name in self._versions

    def __iter__(self) -> Iterator[str]:
        return iter(self._versions)

    def __len__(self) -> int:
        return len(self._versions)

    def add(self, plans: Iterable[Plan]) -> None:
        """Make each the last version of its name."""
        for plan in plans:
            versions = self._versions.setdefault(plan.name, {})
            versions.pop(plan.digest, None)
            versions[plan.digest] = plan

    def every(self) -> list[Plan]:
        return [plan for versions in self._versions.values() for plan in versions.values()]

    def versions(self, name: str, flow: str | None = None) -> list[Plan]:
        """The one whose digest is `flow`, then the others from the last."""
        last_first = reversed(self._versions.get(name, {}).values())
        if len(self._versions.get(name, ())) < 2:
            return list(last_first)
        return sorted(last_first, key=lambda plan: plan.digest != flow)


def versions_in(plans: Mapping[str, Plan], name: str, flow: str | None = None) -> list[Plan]:
    if isinstance(plans, Catalog):
        return plans.versions(name, flow)
    return [plans[name]] if name in plans else []


def _descendants(root: Plan) -> list[Plan]:
    found = dict.fromkeys(pending := list(root.children.values()))
    while pending:
        new = [child for child in pending.pop().children.values() if child not in found]
        found |= dict.fromkeys(new)
        pending += new
    return list(found)
