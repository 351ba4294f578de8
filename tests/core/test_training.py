import copy
import errno
import os
import signal
import warnings
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torchattacks
from helpers import DIGITS_RECIPE, digits_model, relative_error, same_weights, tensors_of
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset, TensorDataset

from reit_audit import evaluate
from reit_core import calibrate, train
from reit_core.training.batches import Batches, augment
from reit_core.training.muon import Muon
from reit_core.training.objectives import noisy_fgsm
from reit_core.training.settings import TrainSettings
from reit_core.training.step import Objective
from reit_core.training.validation import training_warnings
from reit_support.files import read_tensors
from reit_support.stopping import OutOfTime

SHORT = DIGITS_RECIPE | {"epochs": 2, "batch_size": 16, "crop_padding": 1, "flip": True}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def few(digits):
    return digits.train.head(80)


def at_step(number, action):
    """Run `action` once `number` optimiser calls are done."""
    calls = []

    def hook(*_):
        calls.append(1)
        if len(calls) == number:
            action()

    return register_optimizer_step_post_hook(hook)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["natural", "fgsm", "fgsm_rs", "n_fgsm", "pgd", "trades"])
def test_every_trainer_learns(trainer, digits):
    recipe = DIGITS_RECIPE | {"trainer": trainer, "epochs": 4, "attack_steps": 2}
    run = train(digits_model(), digits.train, digits.validation, **recipe)
    assert run.history[-1]["clean"] > 0.4  # chance is 0.1
    assert [row["epoch"] for row in run.history] == [1, 2, 3, 4]


def test_adversarial_training_is_more_robust_than_natural(trained, digits):
    natural = digits_model()
    train(natural, digits.train, **DIGITS_RECIPE | {"trainer": "natural", "epochs": 8})
    plain, robust = (
        evaluate(model, digits.test, attacks=["eot_pgd"], eps=0.125)["eot_pgd"].accuracy
        for model in (natural, trained["reit"])
    )
    assert robust > plain + 0.1


@pytest.mark.parametrize(
    ("trainer", "stock"),
    [
        ("fgsm", lambda m: torchattacks.FGSM(m, 0.1)),
        ("pgd", lambda m: torchattacks.PGD(m, 0.1, 0.025, 10)),
        ("trades", lambda m: torchattacks.TPGD(m, 0.1, 0.025, 10)),
    ],
)
def test_training_attacks_are_torchattacks(trainer, stock, trained, digits):
    model, (x, y) = copy.deepcopy(trained["vanilla"]).double(), tensors_of(digits.test.head(16))
    x = x.double().clamp(0.01, 0.99)
    torch.manual_seed(1)
    loss = Objective(model, TrainSettings(trainer=trainer))(x, y, 0.1)
    torch.manual_seed(1)
    logits = model(stock(model)(x, y))
    expected = F.cross_entropy(logits, y)
    if trainer == "trades":
        p, q = model(x).softmax(1), logits.softmax(1)
        expected = F.cross_entropy(model(x), y) + 6 * (p * (p / q).log()).sum(1).mean()
    assert relative_error(loss, expected) < 1e-9


def test_n_fgsm_is_uniform_noise_and_one_step_that_only_the_pixels_range_clips():
    weights = torch.tensor([[0.0, 0.0], [1.0, -1.0]])  # class 0 loses where pixel 0 leads
    x, y = torch.tensor([0.5, 0.05]).repeat(20_000, 1), torch.zeros(20_000).long()
    torch.manual_seed(0)
    raised, lowered = noisy_fgsm(lambda z: z @ weights.T, x, y, 0.1).T
    shares = torch.linspace(0, 1, 11)
    assert raised.quantile(shares).tolist() == pytest.approx(0.4 + 0.4 * shares, abs=0.005)
    assert lowered.quantile(shares).tolist() == pytest.approx(
        (-0.25 + 0.4 * shares).clamp(min=0), abs=0.005
    )


def test_the_papers_schedule():
    rates = [TrainSettings().lr_at(epoch, 0.5) for epoch in (1, 19, 20, 29, 30, 40)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])


def test_each_cycle_is_a_short_run_of_its_own_at_a_lower_rate(digits):
    steps = []

    def note(optimizer, *_):
        counts = {int(slots["step"]) for slots in optimizer.state.values()}
        steps.append((optimizer.param_groups[0]["lr"], *counts))

    recipe = {"optimizer": "adamw", "schedule": "linear", "lr": 0.01, "eps_ramp": (0, 1)}
    recipe |= {"trainer": "fgsm", "batch_size": 4, "eps": 0.1, "device": "cpu"}
    with register_optimizer_step_post_hook(note):
        run = train(digits_model(), digits.train.head(8), epochs=4, restarts=[1, 3], **recipe)
    shares = [3 / 4, 1 / 4, 7 / 8, 5 / 8, 3 / 8, 1 / 8, 3 / 4, 1 / 4]  # of each cycle, still to go
    cycles = [1, 1, 2, 2, 2, 2, 3, 3]
    rates = [0.01 * left / 0.95 / k**0.5 for left, k in zip(shares, cycles, strict=True)]
    assert [rate for rate, _ in steps] == pytest.approx(rates)
    assert [count for _, count in steps] == [1, 2, 1, 2, 3, 4, 1, 2]
    assert [epoch["eps"] for epoch in run.history] == pytest.approx([0.075, 0.1, 0.1, 0.1])


def test_later_cycles_leave_the_first_as_it_was(digits):
    recipe, images = SHORT | {"schedule": "linear"}, digits.train.head(64)
    short = train(digits_model(), images, **recipe)
    long = train(digits_model(), images, **recipe | {"epochs": 3, "restarts": [2]})
    assert long.history[:2] == short.history


def test_restarts_are_refused_under_the_step_schedule():
    with pytest.raises(ValueError, match="restarts needs schedule=linear"):
        TrainSettings.read({"restarts": [2]})


def test_augmentation_gives_every_crop_and_flip_and_nothing_else():
    image = torch.rand(1, 2, 4, 5)
    padded = F.pad(image, [1] * 4)
    crops = [padded[..., i : i + 4, j : j + 5] for i in range(3) for j in range(3)]
    expected = torch.cat(crops + [crop.flip(-1) for crop in crops])
    got = augment(image.repeat(500, 1, 1, 1), 1, True, torch.Generator().manual_seed(0))
    assert torch.equal(got.unique(dim=0), expected.unique(dim=0))


def test_an_epoch_shows_each_image_once():
    dataset = TensorDataset(torch.rand(12, 1, 2, 2), torch.arange(12))
    batches = Batches(dataset, TrainSettings(epochs=2, batch_size=4), 0, CPU)
    first, second = torch.cat([y for _, y in batches.starting_at(0)]).view(2, 12).tolist()
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second


def test_micro_batches_add_up_to_the_batch(digits):
    models = [digits_model(reit=False) for _ in range(2)]
    for model, size in zip(models, (None, 100), strict=True):
        train(model, digits.train, trainer="fgsm", max_steps=2, micro_batch=size, device="cpu")
    for ours, whole in zip(*(model.parameters() for model in models), strict=True):
        assert torch.allclose(ours, whole, atol=1e-5)


@pytest.mark.parametrize(("trainer", "best"), [("fgsm", 2), ("natural", 3)])
def test_the_best_epoch_on_the_validation_split_is_kept(trainer, best, digits, monkeypatch):
    scores, weights = [(0.5, 0.3), (0.6, 0.4), (0.8, 0.35), (0.7, 0.3)], []

    def scripted(guard, *_):
        weights.append(copy.deepcopy(guard.model.state_dict()))
        return dict(zip(("clean", "robust"), scores[len(weights) - 1], strict=True))

    monkeypatch.setattr("reit_core.training.loop.validate", scripted)
    model = digits_model()
    run = train(model, digits.train.head(8), digits.validation, trainer=trainer, epochs=4)
    assert run.best_epoch == best
    assert [same_weights(model, epoch) for epoch in weights].index(True) == best - 1


def test_staying_at_chance_is_pointed_out(digits):
    with pytest.warns(UserWarning, match="stays at chance"):
        train(digits_model(), digits.train, digits.validation, lr=1e-9, max_steps=1, batch_size=2)


def test_a_collapse_of_robustness_is_pointed_out():
    history = [{"clean": 0.8, "robust": robust} for robust in (0.3, 0.4, 0.05)]
    assert "catastrophic" in training_warnings(history, 10, TrainSettings(trainer="fgsm"))[0]
    assert not training_warnings(history[:2], 10, TrainSettings(trainer="fgsm"))


class Shaky(Dataset):
    """A user's data set with a random transform."""

    def __init__(self, split):
        self.split = split

    def __len__(self):
        return 40

    def __getitem__(self, index):
        image, label = self.split[index]
        return image * torch.rand(()), label


@pytest.mark.parametrize(
    ("number", "optimizer", "own_dataset"),
    [
        (signal.SIGINT, "muon", False),
        (signal.SIGTERM, "sgd", False),
        (signal.SIGINT, "adamw", True),
    ],
)
def test_a_signal_saves_and_the_run_resumes_to_the_same_bits(
    number, optimizer, own_dataset, few, digits, tmp_path
):
    splits = (Shaky(few) if own_dataset else few, digits.validation.head(8))
    recipe = SHORT | {"optimizer": optimizer}
    unbroken, resumed = (digits_model(drop_path_rate=0.2) for _ in range(2))
    expected = train(unbroken, *splits, **recipe)
    stopping = at_step(3, lambda: signal.raise_signal(number))
    with stopping, pytest.raises(KeyboardInterrupt, match="again to resume"):
        train(digits_model(drop_path_rate=0.2), *splits, out=tmp_path, **recipe)
    run = train(resumed, *splits, out=tmp_path, **recipe)
    assert run.resumed
    assert run.history == expected.history
    assert same_weights(resumed, unbroken)


def test_a_truncated_state_falls_back_to_the_one_before(few, tmp_path, capsys):
    first, second = digits_model(), digits_model()
    train(first, few, out=tmp_path, save_seconds=0, **SHORT)
    state = tmp_path / "state.safetensors"
    state.write_bytes(state.read_bytes()[:-100])
    train(second, few, out=tmp_path, **SHORT)
    assert "truncated" in capsys.readouterr().err
    assert same_weights(first, second)


@pytest.mark.parametrize("fault", ["disk", "nan", "memory"])
def test_a_fault_is_explained_and_keeps_the_last_good_state(fault, few, tmp_path, monkeypatch):
    model = digits_model()

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    action, error, message = {
        "disk": (lambda: monkeypatch.setattr(os, "fsync", full), OSError, "No space left"),
        "nan": (lambda: model.backbone.head.bias.data.fill_(torch.nan), FloatingPointError, "lr"),
        "memory": (lambda: torch.empty(2**60, dtype=torch.uint8), MemoryError, "micro_batch"),
    }[fault]
    with at_step(6, action), pytest.raises(error, match=message):
        train(model, few, out=tmp_path, save_seconds=0, **SHORT)
    monkeypatch.undo()
    assert read_tensors(tmp_path / "state.safetensors", "training state")[1]["step"] == 2
    assert not list(tmp_path.glob(".*.partial"))
    assert train(digits_model(), few, out=tmp_path, micro_batch=8, **SHORT).resumed


def test_a_folder_of_another_run_is_refused(few, tmp_path):
    train(digits_model(), few, out=tmp_path, max_steps=1, attack_steps=1)
    with pytest.raises(ValueError, match="differs in lr"):
        train(digits_model(), few, out=tmp_path, max_steps=1, attack_steps=1, lr=0.2)


@pytest.mark.parametrize(
    ("images", "label", "message"),
    [
        (torch.randn(4, 1, 8, 8), 0, r"\[0, 1\]"),
        (torch.ones(4, 1, 8, 8).byte(), 0, "float tensor"),
        (torch.rand(4, 1, 8, 8), 10, "from 0 to 9"),
    ],
)
def test_bad_data_is_refused_before_training(images, label, message):
    with pytest.raises(ValueError, match=message):
        train(digits_model(), TensorDataset(images, torch.full((4,), label)))


class Wrapped(torch.nn.Module):
    """Normalises in place, and returns its logits as `wrap` says."""

    def __init__(self, wrap):
        super().__init__()
        self.inner, self.wrap = digits_model(), wrap

    def forward(self, x):
        return self.wrap(self.inner(x.mul_(2) / 2))


@pytest.mark.parametrize(
    ("wrap", "labels"),
    [
        (lambda logits: SimpleNamespace(logits=logits), lambda y: F.one_hot(y, 10).float()),
        (lambda logits: (logits, None), lambda y: y[:, None]),
        (lambda logits: {"logits": logits}, lambda y: y.int()),
    ],
)
def test_other_outputs_labels_and_a_loader_train_to_the_same_weights(wrap, labels, digits):
    x, y = tensors_of(digits.train.head(40))
    recipe = {"trainer": "trades", "attack_steps": 1, "epochs": 1, "device": "cpu"}
    expected, model = digits_model(), Wrapped(wrap)
    plain = TensorDataset(x, y)
    history = train(expected, plain, plain, batch_size=20, **recipe).history
    loader = DataLoader(TensorDataset(x, labels(y)), batch_size=20, shuffle=True)
    assert train(model, loader, loader, **recipe).history == history
    assert same_weights(model.inner, expected)


def test_what_training_cannot_use_is_refused(digits):
    with pytest.raises(ValueError, match=r"nn\.Module"):
        train(lambda x: x, digits.train)
    with pytest.raises(ValueError, match="sampler"):
        train(digits_model(), DataLoader(digits.train, sampler=[0, 1]))
    with pytest.raises(ValueError, match="TensorDataset"):
        train(digits_model(), tensors_of(digits.train))


def test_a_folder_is_not_reused_after_the_model_or_any_image_has_changed(digits, tmp_path):
    x, y = tensors_of(digits.train.head(64))
    model = Wrapped(lambda logits: logits)
    run = partial(train, dataset=TensorDataset(x, y), out=tmp_path, max_steps=1, trainer="fgsm")
    run(model)
    assert run(model).resumed
    with pytest.raises(ValueError, match="the model's first logits"):
        run(Wrapped(lambda logits: 2 * logits))
    x[1] = 0  # not among the sampled images
    with pytest.raises(ValueError, match=r"the training data.*keep=True"):
        run(model)
    assert run(model, keep=True).resumed


def normalised(deviation, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))
    model.register_buffer("deviation", torch.tensor(deviation), persistent=False)
    model.register_forward_pre_hook(lambda module, x: x[0] / module.deviation)
    return model


def test_a_folder_knows_a_buffer_and_edited_pixels_and_its_start(few, tmp_path):
    run = partial(train, out=tmp_path, max_steps=1, trainer="natural")
    first, without_a_folder, other_start = (normalised(1.0, seed) for seed in (0, 0, 1))
    run(first, few)
    run(without_a_folder, few, out=None)
    assert run(normalised(1.0, 0), few, seed="0").resumed
    with pytest.raises(ValueError, match="the starting weights"):
        run(other_start, few)
    assert run(other_start, few, keep=True).resumed
    assert same_weights(first, without_a_folder)
    assert same_weights(first, other_start)
    refused = normalised(9.0, 2)
    with pytest.raises(ValueError, match="the model's first logits"):
        run(refused, few)
    assert same_weights(refused, normalised(9.0, 2))
    images = few.images.clone()
    images[1] = 0  # not among the sampled images
    with pytest.raises(ValueError, match="the pixels"):
        run(first, replace(few, images=images))


def test_a_folder_knows_a_data_set_that_changes_only_in_later_epochs(few, tmp_path):
    def darkening_after(reads):
        class Darkening(TensorDataset):
            def __getitem__(self, row):
                self.reads = vars(self).get("reads", 0) + 1
                image, label = super().__getitem__(row)
                return image / (1 + (self.reads > reads)), label

        return Darkening(*tensors_of(few))

    run = partial(train, out=tmp_path, max_steps=1, trainer="natural")
    run(normalised(1.0, 0), darkening_after(10**6))
    assert run(normalised(1.0, 0), darkening_after(10**6)).resumed
    with pytest.raises(ValueError, match="the data set's code"):
        run(normalised(1.0, 0), darkening_after(10**5))


def test_the_same_call_resumes_with_the_model_that_an_error_left(few, tmp_path):
    run = partial(train, dataset=few, out=tmp_path, batch_size=8, max_steps=4, trainer="natural")
    model, unbroken = normalised(1.0, 0), normalised(1.0, 0)
    with pytest.raises(OutOfTime):
        run(model, deadline=0)
    with register_optimizer_step_post_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        run(model)
    assert run(model).resumed
    run(unbroken, out=None)
    assert same_weights(model, unbroken)


def test_a_crop_padding_beyond_the_image_is_refused(few):
    with pytest.raises(ValueError, match="crop_padding=9"):
        train(digits_model(), few, crop_padding=9)


def test_a_term_that_drowns_a_layer_is_pointed_out_before_the_first_step(digits):
    model = digits_model()
    model.backbone.blocks[1].attn.qkv.bias.data[48:] = 5
    start = copy.deepcopy(model.state_dict())
    with warnings.catch_warnings(action="error"):
        with pytest.raises(UserWarning, match=r"1 of 2 layers.*blocks\.1\.attn.*calibrate"):
            train(model, digits.train, max_steps=1)
        assert same_weights(model, start)
        calibrate(model, digits.train.images[:32] / 255)
        assert not train(model, digits.train, max_steps=1, batch_size=2).warnings


@pytest.mark.parametrize("shape", [(6, 10), (10, 6)])
def test_muon_takes_torchs_steps_without_their_rounding(shape):
    ours, theirs = (torch.nn.Parameter(torch.ones(shape, dtype=torch.float64)) for _ in range(2))
    optimizers = [
        Muon([ours], lr=0.1, weight_decay=0.5),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
    ]
    for step in range(3):
        ours.grad = theirs.grad = torch.randn(shape, dtype=torch.float64)
        for optimizer in optimizers:
            optimizer.step()
        if step == 0:  # the update is a polynomial in the gradient's singular values
            u, s, vh = torch.linalg.svd(ours.grad / ours.grad.norm(), full_matrices=False)
            for _ in range(5):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            assert relative_error(ours, 0.95 - 0.02 * 10**0.5 * u @ s.diag() @ vh) < 1e-12
    assert relative_error(ours - 0.95**3, theirs - 0.95**3) < 0.03
    assert same_weights(*(optimizer.state_dict()["state"][0] for optimizer in optimizers))


@pytest.mark.parametrize(
    ("clean", "robust", "word"),
    [([0.5, 0.5, 0.5], [0.5, 0.5, 0.5], "chance"), ([0.9, 0.9, 0.9], [0.5, 0.75, 0.25], "overfit")],
)
def test_a_warning_needs_enough_validation_images(clean, robust, word):
    history = [{"clean": c, "robust": r} for c, r in zip(clean, robust, strict=True)]
    (warning,) = training_warnings(history, 2, TrainSettings(), images=200)
    assert word in warning
    assert not training_warnings(history, 2, TrainSettings(), images=8)
