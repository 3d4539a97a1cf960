"""An output layer with a fitted covariance."""
