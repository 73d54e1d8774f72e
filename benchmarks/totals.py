"""The totals of a sweep over architectures, as Markdown."""

import re
from collections import Counter, defaultdict
from typing import Any

from tabulate import tabulate

NOT_BUILT, NO_ATTENTION, DYNAMO_FAILS = "not built or run", "no attention", "fail under Dynamo alone"
EQUAL, FAULT = "equal eager", "wrong value or crash"
_NEEDED_ELSEWHERE = re.compile("used elsewhere|outputs of this graph")


def markdown(rows: list[dict[str, Any]]) -> str:
    table = tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)
    return "\n".join(" ".join(line.split()) for line in table.splitlines())


def _is_refusal(site: str) -> bool:
    return " " in site


def _column(results: list[dict[str, Any]]) -> dict[str, Any]:
    outcomes = Counter(x["outcome"] for x in results)
    sites = [site for x in results for site in x.get("sites", [])]
    possible = [site for site in sites if not _NEEDED_ELSEWHERE.search(site)]
    taken = len(possible) - sum(map(_is_refusal, possible))
    return {
        "architectures": len(results),
        **{outcome: outcomes[outcome] for outcome in (NOT_BUILT, NO_ATTENTION, DYNAMO_FAILS, EQUAL, FAULT)},
        "calls that Dynamo keeps from any backend": sum(x.get("outside", 0) for x in results),
        "calls that are not listed": sum(x.get("unlisted", 0) for x in results),
        "sites": len(sites),
        "sites whose weights are used elsewhere": len(sites) - len(possible),
        "other sites with a kernel": f"{taken} ({taken / max(len(possible), 1):.1%})",
    }


def tables(results: list[dict[str, Any]]) -> str:
    """Of several results for one model, the last counts."""
    groups, refusals = defaultdict(list), defaultdict(Counter)
    for x in {(x["library"], x["attention"], x["name"]): x for x in results}.values():
        groups[x["library"] + ("" if x["attention"] == "eager" else f", {x['attention']}")].append(x)
        for site in filter(_is_refusal, x.get("sites", [])):
            refusals[re.sub(r" at \S+:\d+", "", site)][x["name"]] += 1
    columns = {title: _column(group) for title, group in groups.items()}
    counts = [{"": row} | {title: column[row] for title, column in columns.items()} for row in _column([])]
    reasons = [
        {"why there is no kernel": reason, "sites": names.total(), "most in": ", ".join(dict(names.most_common(3)))}
        for reason, names in sorted(refusals.items(), key=lambda pair: -pair[1].total())
    ]
    return f"{markdown(counts)}\n\n{markdown(reasons)}"
