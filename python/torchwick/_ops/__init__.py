"""What ops need from Python: shapes, backward passes and decompositions."""
