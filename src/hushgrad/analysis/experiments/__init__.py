"""What the analyses share: seeded runs that release nothing, exact scores of their models, and intervals."""
