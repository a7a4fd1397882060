"""Write the table of features that do not go together into the reference."""

import re
from pathlib import Path

from parerm._compatibility import CONFLICTS, FEATURES

PAGE = Path(__file__).with_name("reference.md")
TABLE = re.compile(r"(?<=<!-- conflicts: begin -->\n).*?(?=<!-- conflicts: end -->)", re.DOTALL)


def table() -> str:
    rows = ["| Feature | Does not go with | Because |", "| --- | --- | --- |"]
    for conflict in sorted(CONFLICTS, key=lambda conflict: list(FEATURES).index(conflict.feature)):
        others = "; ".join(FEATURES[other] for other in conflict.others)
        rows.append(f"| {FEATURES[conflict.feature]} | {others} | {conflict.reason} |")
    return "".join(f"{row}\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text("utf-8")), "utf-8")
