"""The two worst cases, which keep the best of several attacks for each image, and no attack."""

from reit_audit.attacks.attack import QUERIES, Attack, register

AUDIT = ("eot_apgd", "mean_field", "averaged_square")
QUERY_AUDIT = ("wide_probes", "averaged_square", "single_square")

register("clean", Attack("clean", sees="nothing"))
register(
    "adaptive",
    Attack(
        "adaptive (worst case)",
        parts=AUDIT,
        reserves=("estimated_gradient", "transfer", "boundary_probes"),
    ),
)
register(
    "query_adaptive",
    Attack(
        "query-only (worst case)",
        {"n_queries": QUERIES, "in_ball": False},
        sees="logits",
        parts=QUERY_AUDIT,
        reserves=("boundary_probes",),
    ),
)
