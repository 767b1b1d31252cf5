"""What preference_ucb_theory.py loads only when asked. None of it needs torch."""
