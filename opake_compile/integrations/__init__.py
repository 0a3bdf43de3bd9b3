"""What other training libraries need of us."""
