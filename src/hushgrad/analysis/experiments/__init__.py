"""What the analyses have in common: seeded runs that release nothing, exact evaluation, and confidence intervals."""
