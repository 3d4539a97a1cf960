"""`fit`, `certify`, the plan, the search, checkpoints and the estimator. Prints nothing."""
