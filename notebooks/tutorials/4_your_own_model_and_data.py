# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 4. Your own timm model and image folder
#
# ReiT changes one line of an attention layer,
#
# $$\mathrm{proj}(\mathrm{attention}(X)) \; \to \; \mathrm{proj}(\mathrm{attention}(X) + R(X, r)),$$
#
# so it fits any timm model that is built from the standard or Swin's window attention. The weights
# and their names stay as they are.

# %% [markdown]
# ## A folder of images
#
# Put the path of yours in the next cell. One folder for each class is enough, and the images may be
# of any size and ordinary format. It is only read. Left at `None`, the notebook makes a temporary
# folder from three of the digits, so that it runs offline.

# %% tags=["parameters"]
folder = None  # such as "~/photos"
image_size = 16  # a multiple of 8; photographs need 32 or more
out = "runs/my_model"  # the trained model is saved in this folder

# %%
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import timm
import torch
from torchvision.transforms import Normalize
from torchvision.transforms.functional import to_pil_image

import reit_audit
import reit_core
from reit_study import load_data
from reit_study.report.plots import legend, panels

scratch = tempfile.TemporaryDirectory()
outputs = reit_core.Outputs(out)
outputs.check("model.safetensors")  # stops here if that is a file of your own


def example_folder():
    example = Path(scratch.name, "three digits")
    names = {3: "three", 5: "five", 8: "eight"}
    for number, (image, label) in enumerate(load_data("digits").train):
        if label in names:
            (example / names[label]).mkdir(parents=True, exist_ok=True)
            to_pil_image(image).save(example / names[label] / f"{number}.png")
    return example


data = load_data(folder or example_folder(), image_size=image_size, validate_every_class=True)

# %% [markdown]
# The last line says what was found, and a warning would name any image that was left out. The
# splits depend on the pixels alone, so every copy of the folder gives the same ones. `train/` and
# `test/` folders, Parquet files and NumPy arrays load too. A tenth of a small folder can miss a
# class, so `validate_every_class` makes sure that the validation split has an image of each.
#
# ## Your model
#
# Here it is a small distilled DeiT, with one output for each class that was found. Attacks work on
# pixels in $[0, 1]$, so the normalisation belongs inside the model.

# %%
shape = {"img_size": image_size, "patch_size": 8, "embed_dim": 48, "depth": 2}


def new_model():
    classes = len(data.classes)
    deit = timm.create_model("deit_tiny_distilled_patch16_224", num_classes=classes, **shape)
    return torch.nn.Sequential(Normalize(*data.statistics), deit)


torch.manual_seed(0)
model = new_model()
before = set(model.state_dict())
reit_core.entangle(model)
after = set(model.state_dict())
print(f"The state_dict has {len(after)} entries, and entangle changed {len(before ^ after)} names.")

# %% [markdown]
# Where the closed form of the search would be wrong, `entangle` says why and changes nothing.

# %%
try:
    reit_core.entangle(timm.create_model("vit_tiny_patch16_224", qk_norm=True, **shape))
except ValueError as error:
    print(error)

# %% [markdown]
# ## Training
#
# `train` takes any `Dataset` of (image, label). Add `out="runs/mine"` to make a long run resumable.
# Validation always uses 10 steps of PGD, however many the training uses.
#
# A small folder leaves very few validation images: with ten images in each of three classes, only
# three. That is too few to trust, since each image then moves the curves below by 33 points. Even
# the example's 30 give only a rough picture, so judge a model by the test result at the end, which
# comes with its interval.

# %%
run = reit_core.train(
    model,
    data.train,
    data.validation,
    trainer="pgd",
    attack_steps=4,
    eps=8 / 255,
    optimizer="muon",
    lr=0.005,
    schedule="linear",
    epochs=12,
    batch_size=32,
    crop_padding=0,
    flip=False,
    progress=folder is not None,
)

figure, panel = panels(height=2.4)
epochs = [row["epoch"] for row in run.history]
for key, label, marker in (("clean", "clean", "o"), ("robust", "PGD-10", "s")):
    panel.plot(epochs, [100 * row[key] for row in run.history], marker=marker, label=label)
panel.set(xlabel="epoch", ylabel="validation accuracy (%)")
legend(figure)
plt.show()

# %% [markdown]
# ## Keeping it
#
# A checkpoint holds the weights and the token settings. For a model of your own making, build it
# again and pass it in. One from `reit_core.build_classifier` needs only the file. `save_checkpoint`
# writes over the path that you give it. `outputs.write` first moves any model that an earlier run
# saved into the folder `earlier`.

# %% tags=["nbval-ignore-output"]
checkpoint = reit_core.save_checkpoint(model, Path(scratch.name, "model.safetensors"))
path = outputs.write("model.safetensors", checkpoint.read_bytes())
print(f"Saved {path.as_posix()}. A relative path starts in this notebook's folder.")

# %%
restored = reit_core.load_checkpoint(path, model=new_model())

result = reit_audit.evaluate(restored, data.test, attacks=["eot_pgd"], progress=False)["eot_pgd"]
print("scored on", result.draws, "fresh draws of the tokens")

# %% tags=["nbval-ignore-output"]
low, high = result.interval
print(f"accuracy under EoT PGD: {result.accuracy:.0%} (95% over images: {low:.0%} to {high:.0%})")

# %% [markdown]
# The command line does all of this for any supported timm name:
#
#     reit train --method reit --data photos --set backbone=deit_tiny_distilled_patch16_224
