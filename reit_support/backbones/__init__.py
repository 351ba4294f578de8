"""Plain classifiers from timm, and their pretrained weights. Start at classifier.py."""
