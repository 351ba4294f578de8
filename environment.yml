# conda, mamba or micromamba: `micromamba create -f environment.yml`, from this folder.
# torchattacks is not on conda-forge, so pip installs the libraries. For JupyterLab 4, or for the
# exact locked versions, follow with `pip install --no-deps -r requirements.lock`.
name: reit
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - torch==2.14.1
      - torchvision==0.29.1
      - -e .[dev]
