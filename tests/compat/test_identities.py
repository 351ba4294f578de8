"""The names of an identity's parts. One that is reworded would no longer be compared."""

import torch
from studies import tiny_study
from torch import nn
from torch.utils.data import TensorDataset

from reit_audit import evaluate
from reit_core import train
from reit_support.files import read_json, read_tensors

OUR_CODE = {"the edited files", "the revision of our layer"}
START = {"the model's first logits on cpu", "the model's first input gradient on cpu"}
DATA = {"the training data", "the validation data"}
PROBE = {"the model's logits", "the model's input gradient"}
WEIGHTS = {"the starting weights", "a tensor of the starting weights", "the class names"}
CHECK = "the way in which your function is checked"


def mine(model, images, labels, eps):
    return images


def test_train_and_evaluate(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    data = TensorDataset(torch.rand(4, 1, 2, 2), torch.arange(4) % 2)
    train(model, data, max_steps=1, out=tmp_path, device="cpu")
    witness = read_tensors(tmp_path / "state.safetensors", "training state")[1]["witness"]
    assert witness.keys() == OUR_CODE | START | DATA | {
        "the revision of our trainer",
        "the model's own source or attributes",
        "the data set's code",
        "the pixels",
    }
    evaluate(model, data, attacks=mine, out=tmp_path)
    files = sorted(tmp_path.rglob("witness.json"), key=lambda path: len(path.parts))
    of_the_model, of_the_attack = (read_json(file, "attack state").keys() for file in files)
    assert of_the_model == OUR_CODE | PROBE | {
        "the revision of our attack",
        "the model's weights",
        "the model's code and attributes",
    }
    assert of_the_attack == {"the edited files", "the code and values of mine"}


def test_a_study(tmp_path):
    study = tiny_study(tmp_path)
    study.add_method("idea", lambda model: None)
    model = study.train("vanilla")
    study.train("idea")
    study.attack(model, mine, 2)
    study.measure(lambda model, images: 0, model)
    found = [
        (set(each.record["inputs"]), set(each.record["witness"])) for each in study.served.values()
    ]
    trainer = OUR_CODE | {"the revision of our trainer"}
    own = {CHECK, "the method's code and values", "the model's code and attributes"}
    attacked = {
        "the weights",
        "the test data",
        "the search's precision",
        "what mine may see and do",
    }
    attack = {CHECK, "the revision of our attack", "the code and values of mine"}
    assert found == [
        (WEIGHTS | DATA, trainer | START),
        (WEIGHTS | DATA | START | {"the settings of the tokens"}, trainer | own),
        (attacked, OUR_CODE | PROBE | attack),
        (
            {"the weights", "the images"},
            OUR_CODE | PROBE | {CHECK, "the function's code and values"},
        ),
    ]
