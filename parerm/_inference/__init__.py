"""What a fitted model says: its table, tests and diagnoses, and its predictions and scores."""
