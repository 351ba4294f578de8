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
# # 6. ReiT in a pretrained model
#
# The token passes through each layer's own weights, so the size of its term
#
# $$R = (q(x) \cdot k(r)) \, v(r)$$
#
# depends on them. In a pretrained model the paper's $\sigma = 0.1$ may make it negligible, or far
# larger than the attention itself. This tutorial measures it in DINOv2-small, looks at the damage,
# and repairs it. It downloads 88 MB of weights the first time.
#
# `build_classifier` normalises the pixels as the weights were trained, so the plain model gives
# the features that `transformers` gives. For images smaller than the weights expect, add
# `enlarge_to=`, as in `image_size=32, enlarge_to=112`.

# %% tags=["nbval-ignore-output"]
import copy

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_images
from torchvision.transforms.functional import resize

import reit_core
from reit_study.report.plots import legend, look, panels

torch.manual_seed(0)
plain = reit_core.build_classifier("dinov2_s", 10, image_size=224, weights="facebook/dinov2-small")
plain = plain.eval().requires_grad_(False)

# scikit-learn's two photographs, by danielbuechele and vultilion on Flickr (CC BY 2.0)
photos = torch.stack([torch.tensor(photo) for photo in load_sample_images().images])
photos = resize(photos.permute(0, 3, 1, 2)[..., 106:533] / 255, [224, 224])

# %% [markdown]
# ## How large is the token's term?
#
# `entangle` gives the method as published. `calibrate` is our addition: it leaves the biases
# out of the token's $k$ and $v$, and sets each layer's $\sigma$ so that $R$ is a chosen share of
# that layer's output. Both work in place, and neither changes a weight. For your own model, give
# `calibrate` some dozens of typical images.

# %%
published = reit_core.entangle(copy.deepcopy(plain), seed=0)
calibrated = copy.deepcopy(published)
layers = reit_core.calibrate(calibrated, photos, ratio=0.05)

figure, panel = panels(height=2.8)
numbers = range(1, len(layers) + 1)
panel.plot(numbers, [layer.before for layer in layers], label="as published", **look(1))
panel.plot(numbers, [layer.after for layer in layers], label="calibrated", **look(2))
panel.axhline(1, color="0.3", linewidth=0.8, linestyle="--", label="as large as the output")
panel.set(yscale="log", xlabel="attention layer", ylabel="R / the layer's output", xticks=numbers)
legend(figure)
plt.show()

# %% [markdown]
# As published, $R$ outweighs the layers that it is added to. The obvious cure, a smaller $\sigma$,
# fails. With $r = 0$ the token's $k$ and $v$ are still the layer's biases. Softmax ignores a
# key bias, so pretraining has left it large, and $R$ does not ignore it.

# %% tags=["nbval-ignore-output"]
for std, bias in ((0.0001, True), (0.1, False)):
    model = reit_core.entangle(copy.deepcopy(plain), std=std, bias=bias)
    sizes = reit_core.term_sizes(model, photos).values()
    print(f"σ = {std}, bias={bias}: R is {min(sizes):.2f} to {max(sizes):.2f} times the output")
    assert (min(sizes) > 1) == bias

# %% [markdown]
# ## What the model sees
#
# DINOv2 gives each patch of an image a vector of features. We paint each patch by the three main
# directions of the plain model's features, so that patches which mean the same look the same. With
# ReiT as published, every patch gets nearly the same features, so its panels have one colour. The
# two calibrated draws differ too little to see, and the cell after the picture measures the
# difference.


# %%
def patch_features(model):
    normalised = (photos - model.mean) / model.deviation
    return model.backbone.forward_features(normalised)[:, 1:]  # without the class token


features = {
    "plain": patch_features(plain),
    "as published": patch_features(published),
    "calibrated": patch_features(calibrated),
    "another draw": patch_features(calibrated),
}
figure, axes = panels(5, 2, height=3.3, subplot_kw={"xticks": [], "yticks": []})
for number, row in enumerate(axes):
    reference = features["plain"][number]
    centre = reference.mean(0)
    directions = torch.linalg.svd(reference - centre, full_matrices=False).Vh[:3].T
    spread = ((reference - centre) @ directions).std(0)
    row[0].imshow(photos[number].permute(1, 2, 0).clamp(0, 1))
    for panel, values in zip(row[1:], features.values(), strict=True):
        colours = torch.sigmoid(1.5 * (values[number] - centre) @ directions / spread)
        panel.imshow(colours.view(16, 16, 3))
for panel, title in zip(axes[0], ["photograph", *features], strict=True):
    panel.set(title=title)
plt.show()

# %% tags=["nbval-ignore-output"]
likeness = {
    name: torch.cosine_similarity(features[name], features["plain"], dim=-1).mean()
    for name in ("as published", "calibrated")
}
for name, cosine in likeness.items():
    print(f"{name}: a cosine of {cosine:.3f} with the plain model's features")
first, second = features["calibrated"], features["another draw"]
print(f"Two calibrated draws differ by {(first - second).norm() / first.norm():.0%}.")
assert likeness["as published"] < 0.5 < 0.9 < likeness["calibrated"]

# %% [markdown]
# The calibrated model keeps what it knew, and is still random. Whether it is also more robust is
# another question, which the `pretrained` notebook puts to the test after fine-tuning.
#
# The same two calls work on a model from Hugging Face's `transformers`, torchvision or timm
# (`docs/models.md`). Check the accuracy on your own data afterwards, and lower `ratio` if it fell.
