"""What must answer at once. It is a package of its own because importing torchwick imports torch."""
