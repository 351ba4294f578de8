"""Write down what a release offers: its names and signatures, its seeded outputs and some pickles.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE:tests python tests/data/frozen/make.py COMMIT [--names-only]
"""

import ast
import inspect
import json
import pickle
import sys
from importlib import import_module
from pathlib import Path

import reit_core

HERE, ROOT = Path(__file__).parent, Path(reit_core.__file__).parents[1]


def defined_names(file):
    """The public names that a module defines, or imports in order to offer them."""
    for statement in ast.parse(file.read_text(encoding="utf-8")).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            stores = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            targets = getattr(statement, "targets", [getattr(statement, "target", None)])
            inside = {id(node) for target in targets for node in ast.walk(target)}
            yield from (node.id for node in stores if id(node) in inside)
        elif isinstance(statement, ast.ImportFrom):
            yield from (alias.name for alias in statement.names if alias.asname == alias.name)


def parameters(function):
    """As in a `def`, with "=" after a name that has a default."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        words.append(stars + parameter.name + "=" * (parameter.default is not parameter.empty))
    return " ".join(words)


def described(name, value):
    """Pairs of a dotted name and its parameters, which are None for anything but a function."""
    is_ours = getattr(value, "__module__", "").startswith("reit_")
    if is_ours and inspect.isclass(value):
        yield name, None if issubclass(value, BaseException) else parameters(value)
        for key, member in vars(value).items():
            if not key.startswith(("_", "model_")):
                method = getattr(value, key) if inspect.isfunction(member) else None
                yield f"{name}.{key}", method and parameters(method)
    else:
        yield name, parameters(value) if is_ours and inspect.isroutine(value) else None


def names():
    for file in sorted(ROOT.glob("reit_*/**/*.py")):
        path = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        module = import_module(path)
        public = [*defined_names(file), *getattr(module, "__all__", ())]
        public = [name for name in public if not name.startswith("_") and len(name) > 1]
        yield path, dict(pair for n in public for pair in described(n, getattr(module, n)))


def write_lines(path, pairs):
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in pairs]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def pickles():
    """Objects that people pickle whole. The model has run, so it holds prepared tokens."""
    import torch
    from helpers import pictures, tiny

    torch.manual_seed(0)
    model, x = reit_core.entangle(tiny(), seed=0), pictures(2)
    model(x)
    result = reit_core.evaluate(model, x, [0, 1], attacks="fgsm", progress=False)["fgsm"]
    objects = {
        "model": model,
        "images": x,
        "result": result,
        "estimate": result.estimate,
        "attack": reit_core.Attack("mine", images=x),
        "split": reit_core.load_data("digits").test.head(2),
    }
    return {"objects": pickle.dumps(objects), "correct": result.correct}


if __name__ == "__main__":
    commit = sys.argv[1]
    write_lines(HERE / f"names_{commit}.json", names())
    if "--names-only" not in sys.argv:
        from seeded_outputs import CASES, output_of

        write_lines(HERE / "outputs.json", ((case, output_of(case)) for case in CASES))
        (HERE / f"objects_{commit}.pickle").write_bytes(pickle.dumps(pickles()))
