"""Install the dependencies beside a running Jupyter, after `pip install --no-deps`.

    python -m reit_study.install [OPTIONS FOR PIP]

torchattacks pins a `requests` of 2020 and never imports it. pip cannot lift a pin, and to meet this
one it would downgrade requests or JupyterLab. This file needs only the standard library.
"""

import re
import subprocess
import sys
from importlib import metadata

WITHOUT_DEPENDENCIES = "torchattacks"
# pip is told to keep these, so it stops before it would change a server or a running kernel.
KEPT = re.compile(
    r"requests|urllib3|jupyter.*|notebook|ipykernel|ipython|ipywidgets|tornado|pyzmq|traitlets"
    r"|google-colab"
)


def pip_commands(requirements: list[str], installed: dict[str, str]) -> list[list[str]]:
    """The arguments of each `pip install`, for a package's `Requires-Dist` lines."""
    needed = [line for line in requirements if "extra ==" not in line]
    alone = [line for line in needed if line.startswith(WITHOUT_DEPENDENCIES)]
    others = [line for line in needed if line not in alone]
    pins = [f"{name}=={version}" for name, version in installed.items() if KEPT.fullmatch(name)]
    return [[*others, *pins], ["--no-deps", *alone]]


def main(options: list[str]) -> int:
    names = {found.name.lower() for found in metadata.distributions() if found.name}
    installed = {name: metadata.version(name) for name in sorted(names)}
    for arguments in pip_commands(metadata.requires("reit-core") or [], installed):
        done = subprocess.run([sys.executable, "-m", "pip", "install", *options, *arguments])
        if done.returncode:
            print("The install is not complete. Jupyter is as it was.", file=sys.stderr)
            return done.returncode
    print("reit is installed, and a complaint above about torchattacks is expected.")
    print("`reit notebooks` copies out the tutorials.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
