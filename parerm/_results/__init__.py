"""What a fit has found: the fitted model, its report, its table and its caveats."""
