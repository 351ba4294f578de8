"""The paper's attacks, the adaptive audit, scoring and operation counts."""
