"""Declare the packages' files to be released code, for which the revision numbers vouch.

python tools/vouch.py           write reit_support/release.json
python tools/vouch.py --check   fail if it is out of date

Run it only to publish a change that alters no result, or whose stage has a new revision. After it,
results that were stored before the change are reused. An experiment in a clone never needs it.
"""

import json
import subprocess
import sys

from reit_support import release

SEEDED_TESTS = "tests/compat/test_seeded_outputs.py"


def vouch() -> None:
    if subprocess.run([sys.executable, "-m", "pytest", SEEDED_TESTS], cwd=release.ROOT).returncode:
        sys.exit("The seeded outputs have changed, so the revision numbers cannot vouch for this.")
    lines = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in release.manifest().items()]
    release.MANIFEST.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def check() -> None:
    files = release.our_files(*release.PACKAGES)
    if edited := sorted(name for name, text in files.items() if release.is_edited(name, text)):
        sys.exit(f"Not in release.json as they are: {', '.join(edited)}.\n\n{__doc__}")


if __name__ == "__main__":
    check() if "--check" in sys.argv else vouch()
