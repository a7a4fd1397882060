from parerm._absorb.panel_newton import score_weights as score_weights  # FORWARD
