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

# %%
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import timm
import torch
from torchvision.transforms import Normalize
from torchvision.transforms.functional import to_pil_image

import reit_core
from reit_study.report.plots import panels

torch.manual_seed(0)
shape = {"img_size": 16, "patch_size": 8, "embed_dim": 48, "depth": 2}
deit = timm.create_model("deit_tiny_distilled_patch16_224", num_classes=3, **shape)
keys = list(deit.state_dict())
reit_core.entangle(deit)
print("same keys:", list(deit.state_dict()) == keys)

# %% [markdown]
# Where the closed form of the search would be wrong, `entangle` says why and changes nothing.

# %%
try:
    reit_core.entangle(timm.create_model("vit_tiny_patch16_224", qk_norm=True, **shape))
except ValueError as error:
    print(error)

# %% [markdown]
# ## A folder of images
#
# One folder for each class is enough. We make one from the digits, so that this runs offline; put
# the path of yours in its place. Images may be of any size and ordinary format. The splits depend
# on the pixels alone, so every copy of the folder gives the same ones.

# %%
scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name, "my photos")
names = {3: "three", 5: "five", 8: "eight"}
for number, (image, label) in enumerate(reit_core.load_data("digits").train):
    if label in names:
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(folder / names[label] / f"{number}.png")

data = reit_core.load_data(folder, image_size=16)
data.classes, len(data.train), len(data.validation), len(data.test)

# %% [markdown]
# ## Training
#
# Attacks work on pixels in $[0, 1]$, so the normalisation belongs inside the model. `train` takes
# any `Dataset` of (image, label). With `out`, running the cell again resumes it.

# %%
model = torch.nn.Sequential(Normalize([0.3] * 3, [0.38] * 3), deit)
recipe = {"trainer": "pgd", "attack_steps": 4, "eps": 8 / 255, "optimizer": "muon", "lr": 0.005}
recipe |= {"epochs": 12, "batch_size": 32, "schedule": "linear", "crop_padding": 0, "flip": False}
run = reit_core.train(
    model, data.train, data.validation, out=Path(scratch.name, "run"), progress=False, **recipe
)

figure, panel = panels(height=2.4)
epochs = [row["epoch"] for row in run.history]
for key, label, marker in (("clean", "clean", "o"), ("robust", "PGD-10", "s")):
    panel.plot(epochs, [100 * row[key] for row in run.history], marker=marker, label=label)
panel.set(xlabel="epoch", ylabel="validation accuracy (%)")
panel.legend()
plt.show()

# %% [markdown]
# ## Keeping it
#
# A checkpoint holds the weights and the token settings. For a model of your own making, build it
# again and pass it in. One from `reit_core.build_classifier` needs only the file.

# %%
path = reit_core.save_checkpoint(model, Path(scratch.name, "model.safetensors"))
plain = timm.create_model("deit_tiny_distilled_patch16_224", num_classes=3, **shape)
restored = reit_core.load_checkpoint(path, model=torch.nn.Sequential(model[0], plain))

result = reit_core.evaluate(restored, data.test, attacks=["eot_pgd"], progress=False)["eot_pgd"]
print("scored on", result.draws, "draws; mostly right under attack:", result.accuracy > 0.5)
scratch.cleanup()

# %% [markdown]
# The command line does all of this for any supported timm name:
#
#     reit train --method reit --data "my photos" --set backbone=deit_tiny_distilled_patch16_224
