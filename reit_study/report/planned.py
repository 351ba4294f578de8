"""Which files a notebook will write, so that a clash with a user's file is found before it runs."""

import re

ANY_REQUEST = "any"  # for a part of index.html, whose earlier version is kept whole
_SUFFIXES = {"table": ("csv", "md", "tex"), "figure": ("png", "pdf")}


def planned_files(name: str, code: str) -> list[str]:
    """The files that a notebook will write, as far as its code spells out their names."""
    calls = re.findall(r"""report\.(?:lead_)?(table|figure)\(\s*(?:name=)?["'](.+?)["']""", code)
    files = [f"{kind}s/{stem}.{suffix}" for kind, stem in calls for suffix in _SUFFIXES[kind]]
    return [*files, f"pages/{name}.json", f"results/{name}.json"]
