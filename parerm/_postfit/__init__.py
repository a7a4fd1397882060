"""What follows a fit: predictions, scores, tests, effects and calibration."""
