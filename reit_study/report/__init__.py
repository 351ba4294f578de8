"""Tables, plots, verdicts and pages."""

import lazy_loader

# `reit_study` offers these four modules under its own name.
__getattr__, *_ = lazy_loader.attach(__name__, ["pictures", "plots", "verdicts", "wording"])
