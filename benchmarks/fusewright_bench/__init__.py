"""`python -m fusewright bench`. Nothing in here is public."""
