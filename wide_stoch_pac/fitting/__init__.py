"""`fit`, `certify`, `sweep`, the plan, the search, checkpoints and the estimators. Prints nothing."""
