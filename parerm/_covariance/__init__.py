"""From the rows' influence on an estimate to its covariance."""
